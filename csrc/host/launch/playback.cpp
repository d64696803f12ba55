#include "host/launch/playback.h"

namespace pypto {
namespace {

constexpr int64_t kMaxBytesOfOne = 16 << 20;

// A recorded step holds its function, its count of views, the views, and its settings.
constexpr int kHeadWords = 2, kViewWords = 8, kMostViews = 80;
// A long recording is out of the cache by its next use, so steps are prefetched. A view fills one
// cache line, and most steps have up to four views.
constexpr int kStepsAhead = 2, kUsualStepLines = 5;
// An address is recorded as the number of a region, shifted this far, plus an offset.
constexpr int kRegionShift = 48;

std::atomic<int64_t> bytes_of_all{0};

}  // namespace

Regions regions_of(const Launch& launch, const Block& block) {
  Regions regions;
  regions.reserve(16 + launch.kernel.pointer_count);
  regions.push_back({nullptr, nullptr});
  regions.push_back(gemm_scratch());
  for (const Buffer& buffer : block.ub) regions.push_back(buffer.hull());
  for (const Buffer& buffer : block.cube) regions.push_back(buffer.hull());
  for (int i = 0; i < launch.kernel.pointer_count; ++i)
    regions.push_back({launch.arguments[i].begin, launch.arguments[i].end});
  return regions;
}

Recording::~Recording() { bytes_of_all -= bytes_; }

int64_t Recording::total_bytes() { return bytes_of_all; }

void Recording::start(int64_t block_count) {
  blocks_.resize(block_count);
  state_ = kUnderway;
}

void Recording::finish(bool has_run_to_the_end) {
  starts_ = decltype(starts_)();
  const bool is_complete = has_run_to_the_end && !is_abandoned_;
  if (!is_complete) words_.clear(), blocks_.clear();
  words_.shrink_to_fit();
  blocks_.shrink_to_fit();
  bytes_ = words_.size() * sizeof(int64_t) + blocks_.size() * sizeof(blocks_[0]);
  for (const auto& steps : blocks_) bytes_ += steps.capacity() * sizeof(steps[0]);
  bytes_of_all += bytes_;
  state_ = is_complete ? kReady : kRefused;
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
          regions[at[0] >> kRegionShift].begin + (at[0] & ((int64_t{1} << kRegionShift) - 1));
      new (&space.views[i]) View(const_cast<char*>(data), DataType(at[1] >> 1), at[2], at[3], at[4],
                                 at[1] & 1, at[5], at[6], at[7]);
    }
    reinterpret_cast<Step>(head[0])(space.views, at);
    if (++done % 16 == 0 && interrupts.poll()) return;
  }
}

BlockRecorder::BlockRecorder(Recording& recording, int64_t block, const Regions& regions)
    : recording_(recording), steps_(recording.blocks_[block]), regions_(regions) {
  steps_.clear();  // a restarted block drops the steps of its first attempt
  if (!has_given_up()) recorder = this;
}

// Steps that touch only on-chip memory repeat often, so each distinct step is stored once.
void BlockRecorder::add(Step step, const View* views, int count, const void* settings,
                        std::size_t bytes) {
  std::string text;
  append(text, {reinterpret_cast<std::intptr_t>(step), count});
  for (const View* x = views; x != views + count; ++x) {
    append(text, {encode_address(*x), int64_t(x->dtype) << 1 | x->by_columns, x->rows, x->cols,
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

// Recording gives up on a view that no single region holds. Such a view is in an op's private
// memory, or runs on from one argument into another that happens to follow it.
int64_t BlockRecorder::encode_address(const View& view) {
  if (!view.data) return 0;
  for (std::size_t i = 1; i < regions_.size(); ++i) {
    if (regions_[i].begin <= view.data && view.end() <= regions_[i].end)
      return int64_t(i) << kRegionShift | (view.data - regions_[i].begin);
  }
  give_up();
  return 0;
}

}  // namespace pypto
