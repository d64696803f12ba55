#include "host/playback.h"

namespace pypto {
namespace {

constexpr int64_t kMaxBytesOfOne = 16 << 20, kMaxBytesOfAll = 64 << 20;
constexpr std::size_t kMaxLaunchesKnown = 8192;

// A step is its function, its count of views, the views, and its settings.
constexpr int kHeadWords = 2, kViewWords = 8, kMostViews = 80;
// A long recording has left the cache since its last use, so steps are fetched ahead. A view fills
// one cache line, and most steps have up to four.
constexpr int kStepsAhead = 2, kUsualStepLines = 5;
// A place is the number of a region, and an offset in this many bits.
constexpr int kPlaceBits = 48;

std::atomic<int64_t> bytes_of_all{0};

void append(std::string& words, std::initializer_list<int64_t> more) {
  words.append(reinterpret_cast<const char*>(more.begin()), more.size() * sizeof(int64_t));
}

// Which products run on AMX depends on the frozen weights that an argument reaches, and on their
// forms.
void describe_frozen(FrozenWeights frozen, const Argument& x, std::string& key) {
  for (const FrozenWeight* w = frozen.first; w != frozen.first + frozen.count; ++w) {
    if (!w->hull().overlaps({x.begin, x.end})) continue;
    append(key, {w->depth, w->width, w->data - x.begin, w->bytes_per_element, w->is_bf16,
                 w->by_columns, w->is_for_amx});
  }
  append(key, {-1});
}

// All that the course of a launch depends on. Its checks depend on nothing else either.
void describe(const Launch& launch, std::string& key) {
  const Kernel& kernel = launch.kernel;
  const FrozenWeights frozen = frozen_weights();
  key.assign(reinterpret_cast<const char*>(launch.scalars), kernel.scalar_cells * sizeof(int64_t));
  append(key, {reinterpret_cast<std::intptr_t>(&kernel), launch.block_count});
  for (int i = 0; i < kernel.pointer_count; ++i) {
    const Argument& x = launch.arguments[i];
    append(key, {x.data ? x.data - x.begin : -1, x.end - x.begin});
    describe_frozen(frozen, x, key);
    for (int j = 0; j < i; ++j) {
      const Argument& y = launch.arguments[j];
      if (x.begin < y.end && y.begin < x.end) append(key, {-2 - j, x.begin - y.begin});
    }
  }
}

}  // namespace

__thread Recorder* recorder = nullptr;

void record(Step step, const View* views, int count, const void* settings, std::size_t bytes) {
  Recorder* const own = std::exchange(recorder, nullptr);
  step(views, settings);
  own->add(step, views, count, settings, bytes);
  if (!own->has_given_up()) recorder = own;
}

void give_up_recording() {
  if (recorder) std::exchange(recorder, nullptr)->give_up();
}

Regions regions_of(const Launch& launch, const Block& block) {
  Regions regions;
  regions.reserve(16 + launch.kernel.pointer_count);
  regions.push_back({nullptr, nullptr});
  regions.push_back(room_for_products());
  for (const Buffer& buffer : block.ub) regions.push_back(buffer.hull());
  for (const Buffer& buffer : block.cube) regions.push_back(buffer.hull());
  for (int i = 0; i < launch.kernel.pointer_count; ++i)
    regions.push_back({launch.arguments[i].begin, launch.arguments[i].end});
  return regions;
}

Recording::~Recording() { bytes_of_all -= bytes_; }

std::shared_ptr<Recording> Recording::find(const Launch& launch) {
  if (!launch.kernel.is_recordable) return nullptr;
  static std::mutex mutex;
  // Never destroyed, as other threads may still be launching when the process exits.
  static auto& known = *new std::unordered_map<std::string, std::shared_ptr<Recording>>;
  static auto& key = *new std::string;
  // Waiting could be for ever, if the holder was left behind by a fork.
  const std::unique_lock<std::mutex> lock(mutex, std::try_to_lock);
  if (!lock) return nullptr;
  describe(launch, key);
  const auto found = known.find(key);
  if (found == known.end()) {
    if (known.size() == kMaxLaunchesKnown) known.clear();
    known.emplace(key, std::make_shared<Recording>());
    return nullptr;
  }
  Recording& recording = *found->second;
  if (recording.is_ready()) return found->second;
  if (recording.state_ != kSeen || bytes_of_all >= kMaxBytesOfAll) return nullptr;
  recording.blocks_.resize(launch.block_count);
  recording.state_ = kUnderway;
  return found->second;
}

void Recording::finish(bool has_run_to_the_end) {
  starts_ = decltype(starts_)();
  const bool is_whole = has_run_to_the_end && !is_spoilt_;
  if (!is_whole) words_.clear(), blocks_.clear();
  words_.shrink_to_fit();
  blocks_.shrink_to_fit();
  bytes_ = words_.size() * sizeof(int64_t) + blocks_.size() * sizeof(blocks_[0]);
  for (const auto& steps : blocks_) bytes_ += steps.capacity() * sizeof(steps[0]);
  bytes_of_all += bytes_;
  state_ = is_whole ? kReady : kRefused;
}

void Recording::play(int64_t block, const Regions& regions, Interrupts& interrupts) const {
  union Unset {
    Unset() {}
    View views[kMostViews];
  } space;
  const std::vector<std::uint32_t>& steps = blocks_[block];
  for (std::size_t done = 0; done < steps.size();) {
    const int64_t* const next = &words_[steps[std::min(done + kStepsAhead, steps.size() - 1)]];
    for (int line = 0; line < kUsualStepLines; ++line) __builtin_prefetch(next + line * kViewWords);
    const int64_t *const head = &words_[steps[done]], *at = head + kHeadWords;
    for (int64_t i = 0; i < head[1]; ++i, at += kViewWords) {
      const char* const data =
          regions[at[0] >> kPlaceBits].begin + (at[0] & ((int64_t{1} << kPlaceBits) - 1));
      new (&space.views[i]) View(const_cast<char*>(data), DataType(at[1] >> 1), at[2], at[3], at[4],
                                 at[1] & 1, at[5], at[6], at[7]);
    }
    reinterpret_cast<Step>(head[0])(space.views, at);
    if (++done % 16 == 0 && interrupts.poll()) return;
  }
}

Recorder::Recorder(Recording& recording, int64_t block, const Regions& regions)
    : recording_(recording), steps_(recording.blocks_[block]), regions_(regions) {
  steps_.clear();  // of a block that restarts
  if (!has_given_up()) recorder = this;
}

// Steps that touch on-chip memory alone come again and again, so each is kept once.
void Recorder::add(Step step, const View* views, int count, const void* settings,
                   std::size_t bytes) {
  std::string text;
  append(text, {reinterpret_cast<std::intptr_t>(step), count});
  for (const View* x = views; x != views + count; ++x) {
    append(text, {place_of(*x), int64_t(x->dtype) << 1 | x->by_columns, x->rows, x->cols,
                  x->line_stride, x->panel_log2, x->panel_stride, x->skip});
  }
  text.append(static_cast<const char*>(settings), bytes);
  text.resize(round_up(text.size(), sizeof(int64_t)));

  const std::lock_guard<std::mutex> lock(recording_.mutex_);
  std::vector<int64_t>& words = recording_.words_;
  const auto [entry, is_new] = recording_.starts_.try_emplace(text, words.size());
  if (is_new) {
    words.resize(words.size() + text.size() / sizeof(int64_t));
    std::memcpy(&words[entry->second], text.data(), text.size());
  }
  steps_.push_back(entry->second);
  const int64_t size =
      words.size() * sizeof(int64_t) + ++recording_.step_count_ * sizeof(steps_[0]);
  if (size > kMaxBytesOfOne || count > kMostViews) give_up();
}

// A view that no one region holds is in an op's private memory, or runs on from one argument into
// another that happens to follow it.
int64_t Recorder::place_of(const View& view) {
  if (!view.data) return 0;
  for (std::size_t i = 1; i < regions_.size(); ++i) {
    if (regions_[i].begin <= view.data && view.end() <= regions_[i].end)
      return int64_t(i) << kPlaceBits | (view.data - regions_[i].begin);
  }
  give_up();
  return 0;
}

}  // namespace pypto
