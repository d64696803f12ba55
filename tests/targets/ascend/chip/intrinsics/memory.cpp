#include "memory.h"

#include <algorithm>

#include "core.h"

namespace chip {
namespace {

struct Instruction {
  pipe_t pipe;
  int actor;  // its place in a Clock
  uint32_t time;
  bool in_order;
} current;

const Clock& known() { return core->pipes[current.pipe].known; }

// The page on PipeBarrier: two stores of MTE3 to one address can finish in either order.
void require_ordered_store(uint64_t address, uint64_t end) {
  auto& stores = core->stores;
  auto next = stores.lower_bound(end);
  while (next != stores.begin() && std::prev(next)->second.first > address) {
    const uint32_t time = std::prev(next)->second.second;
    REQUIRE(time <= known()[current.actor],
            "two stores of pipe MTE3 overlap in GM, with no pipe_barrier(PIPE_MTE3) between them");
    stores.erase(std::prev(next));
  }
  stores[address] = {end, current.time};
}

}  // namespace

std::vector<std::pair<uint64_t, uint64_t>> allocations;

void join(Clock& clock, const Clock& other) {
  for (size_t i = 0; i < clock.size(); ++i) clock[i] = std::max(clock[i], other[i]);
}

const char* name_of(pipe_t pipe) {
  static const char* const kNames[] = {"S", "V", "M", "MTE1", "MTE2", "MTE3", "ALL", "FIX"};
  return kNames[pipe];
}

void issue(pipe_t pipe, bool in_order) {
  const bool on_cube = pipe == PIPE_M || pipe == PIPE_MTE1 || pipe == PIPE_FIX;
  REQUIRE(core->is_cube() ? pipe != PIPE_V : !on_cube, "this core has no pipe %s", name_of(pipe));
  acquire(pipe, core->pipes[PIPE_S].known);
  current = {pipe, core->place * kPipes + pipe, ++core->pipes[pipe].issued, in_order};
}

Clock after(pipe_t pipe) {
  Clock clock = core->pipes[pipe].known;
  join(clock, core->pipes[PIPE_S].known);
  clock[core->place * kPipes + pipe] = core->pipes[pipe].issued;
  return clock;
}

void acquire(pipe_t pipe, const Clock& clock) { join(core->pipes[pipe].known, clock); }

const uint8_t* Buffer::peek(int64_t address, int64_t count) {
  REQUIRE(size_, "this core has no %s", name_);
  REQUIRE(address >= 0 && address + count <= size_ + spare_, "%ld bytes at %#lx are outside %s",
          count, address, name_);
  if (bytes_.empty()) {
    bytes_.assign(size_ + spare_, kPoison);
    history_.resize((size_ + spare_) / kBlockBytes);
  }
  return bytes_.data() + address;
}

void Buffer::require_written(const History& last, int64_t block, const char* verb) const {
  if (last.written_at <= known()[last.writer]) return;
  const char* pipe = name_of(current.pipe);
  if (last.writer != current.actor) {
    fail("pipe %s %s %s at %#lx, and nothing makes it wait for the write by pipe %s", pipe, verb,
         name_, block * kBlockBytes, name_of(pipe_t(last.writer % kPipes)));
  }
  REQUIRE(last.in_order || last.written_at == current.time,
          "pipe %s writes %s at %#lx twice, with no pipe_barrier(PIPE_%s) between", pipe, name_,
          block * kBlockBytes, pipe);
}

const uint8_t* Buffer::read(int64_t address, int64_t count) {
  const uint8_t* bytes = peek(address, count);
  for (int64_t block = address / kBlockBytes; block * kBlockBytes < address + count; ++block) {
    require_written(history_[block], block, "reads");
    history_[block].read_at[current.pipe] = current.time;
  }
  return bytes;
}

uint8_t* Buffer::write(int64_t address, int64_t count) {
  const uint8_t* bytes = peek(address, count);
  REQUIRE(address + count <= size_, "%ld bytes at %#lx are outside %s", count, address, name_);
  for (int64_t block = address / kBlockBytes; block * kBlockBytes < address + count; ++block) {
    History& last = history_[block];
    require_written(last, block, "writes");
    for (int pipe = 0; pipe < kPipes; ++pipe) {
      const int reader = owner_ * kPipes + pipe;
      REQUIRE(reader == current.actor || last.read_at[pipe] <= known()[reader],
              "pipe %s writes %s at %#lx, and nothing makes it wait for the read by pipe %s",
              name_of(current.pipe), name_, block * kBlockBytes, name_of(pipe_t(pipe)));
    }
    last = {current.time, {}, uint8_t(current.actor), current.in_order};
  }
  return const_cast<uint8_t*>(bytes);
}

uint8_t* global(uint64_t address, int64_t count) {
  for (const auto& [start, end] : allocations) {
    if (start <= address && address + count <= end) return reinterpret_cast<uint8_t*>(address);
  }
  fail("pipe %s reaches %ld bytes of GM that are in no tensor", name_of(current.pipe), count);
}

void store_global(uint64_t address, const uint8_t* bytes, int64_t count) {
  uint8_t* place = global(address, count);
  const int code = field(core->control, kAtomicType, 3), op = field(core->control, kAtomicOp, 2);
  if (code == 0) {
    if (current.pipe == PIPE_MTE3) require_ordered_store(address, address + count);
    std::memcpy(place, bytes, count);
    return;
  }
  REQUIRE(op != kStaleAtomicOp, "the atomic mode is as an earlier op left it");
  REQUIRE(op == 0 && code < 7, "of the atomic stores, only sums have a host version");
  const Type type = std::array{F32, F16, S16, S32, S8, BF16}[code - 1];
  const int bits = bits_of(type);
  for (int64_t i = 0; i < count / size_of(type); ++i) {
    const double sum =
        decode(type, get_bits(place, i, bits)) + decode(type, get_bits(bytes, i, bits));
    set_bits(place, i, bits, encode(type, sum));
  }
}

}  // namespace chip
