#include "host/launch/recording_cache.h"

#include <list>
#include <string_view>

namespace pypto {
namespace {

// The frozen weights within an argument, and how they are packed, decide which GEMMs run on AMX.
void describe_frozen(FrozenWeights frozen, const Argument& x, std::string& key) {
  for (const FrozenWeight* w = frozen.first; w != frozen.first + frozen.count; ++w) {
    if (!w->hull().overlaps({x.begin, x.end})) continue;
    append(key, {w->depth, w->width, w->data - x.begin, w->bytes_per_element, w->is_bf16,
                 w->by_columns, w->is_for_amx});
  }
  append(key, {-1});
}

// Builds a key from everything that a launch's control flow and bounds checks depend on.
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

// Holds a bounded number of launches and of recorded bytes, and evicts the least recently used.
class RecordingCache {
 public:
  std::shared_ptr<Recording> find(const Launch& launch) {
    describe(launch, key_);
    const auto found = index_.find(key_);
    if (found == index_.end()) {
      if (entries_.size() == kMaxEntries) evict_oldest();
      entries_.push_back({key_, std::make_shared<Recording>()});
      index_.emplace(entries_.back().key, std::prev(entries_.end()));
      return nullptr;
    }
    const Entries::iterator entry = found->second;
    const bool records = entry->recording->is_new() && make_room_for(entry);
    entries_.splice(entries_.end(), entries_, entry);
    if (records) entry->recording->start(launch.block_count);
    return records || entry->recording->is_ready() ? entry->recording : nullptr;
  }

 private:
  static constexpr std::size_t kMaxEntries = 8192;
  static constexpr int64_t kMaxBytes = 64 << 20;

  struct Entry {
    std::string key;
    std::shared_ptr<Recording> recording;
  };
  using Entries = std::list<Entry>;

  // Evicts only what has gone unused since `entry` was last launched. Otherwise a cycle of launches
  // that does not fit would keep recording each one and evicting it before it is played.
  bool make_room_for(Entries::iterator entry) {
    while (Recording::total_bytes() >= kMaxBytes && entries_.begin() != entry) evict_oldest();
    return Recording::total_bytes() < kMaxBytes;
  }

  void evict_oldest() {
    index_.erase(entries_.front().key);
    entries_.pop_front();
  }

  Entries entries_;  // the least recently used first
  std::unordered_map<std::string_view, Entries::iterator> index_;
  std::string key_;  // reused, so that a lookup allocates nothing
};

}  // namespace

std::shared_ptr<Recording> find_recording(const Launch& launch) {
  if (!launch.kernel.is_recordable) return nullptr;
  static std::mutex mutex;
  // The cache is never destroyed, as other threads may still be launching when the process exits.
  static auto& cache = *new RecordingCache;
  // The lock is only tried, since a thread that held it across a fork would never release it.
  const std::unique_lock<std::mutex> lock(mutex, std::try_to_lock);
  return lock ? cache.find(launch) : nullptr;
}

}  // namespace pypto
