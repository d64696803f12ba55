// The state of the cores of a launch.
#pragma once

#include <algorithm>
#include <deque>
#include <functional>
#include <map>
#include <optional>
#include <vector>

#include "intrinsics.h"
#include "memory.h"
#include "numbers.h"

namespace chip {

// Ends the launch with a message that names the broken rule.
[[noreturn]] __attribute__((format(printf, 1, 2))) void fail(const char* format, ...);
#define REQUIRE(condition, ...) ((condition) ? void() : fail(__VA_ARGS__))

inline void require_range(const char* what, int64_t value, int64_t least, int64_t most) {
  REQUIRE(least <= value && value <= most, "%s is %ld, outside [%ld, %ld]", what, value, least,
          most);
}

inline void require_multiple(const char* what, int64_t value, int64_t unit) {
  REQUIRE(value % unit == 0, "%s is %ld, not a multiple of %ld", what, value, unit);
}

constexpr int64_t ceil_div(int64_t value, int64_t unit) { return (value + unit - 1) / unit; }
constexpr int64_t round_up(int64_t value, int64_t unit) { return ceil_div(value, unit) * unit; }
constexpr uint64_t field(uint64_t word, int first, int count) {
  return word >> first & ((uint64_t(1) << count) - 1);
}

// A register that holds whatever an earlier op left, until this kernel sets it.
struct Setting {
  uint64_t get() const {
    REQUIRE(value, "%s is as an earlier op left it", name);
    return *value;
  }
  const char* name;
  std::optional<uint64_t> value{};
};

struct Loops {
  Setting sizes, inner_strides{"a DMA loop's stride"}, outer_strides{"a DMA loop's stride"};
};

// Bits of the control register, from the page on SetCtrlSpr.
enum Control {
  kAtomicType = 6,
  kAtomicOp = 9,
  kFp8IsHif8 = 45,
  kFloatsOverflow = 48,
  kIntegersSaturate = 53,
  kCastsWrap = 59,
  kGlobalSaturation = 60,
};
constexpr int kStaleAtomicOp = 3;  // no op has this code, so a store can tell that it was left

struct Mutex {
  int holder = -1, last_holder = -1;
  Clock released{};
};

struct Core {
  Core(struct Block& block, int place);
  bool is_cube() const { return place == 0; }
  bool control_bit(Control bit) const { return control >> bit & 1; }

  Block& block;
  const int place;  // 0 is the cube core, and 1 and 2 are the vector cores
  Pipe pipes[kPipes];
  Buffer ub;

  // The page on InitSocState lists what an earlier op may have changed. It leaves bit 48 of the
  // control register to the runtime, and the loop into L1 to the op that used it.
  uint64_t control = 1ul << kAtomicType | kStaleAtomicOp << kAtomicOp | 1ul << kFp8IsHif8 |
                     1ul << kFloatsOverflow | 1ul << kIntegersSaturate | 1ul << kCastsWrap;
  Loops to_ub{{"the loop size of moves into the UB"}};
  Loops from_ub{{"the loop size of moves out of the UB"}};
  Loops to_l1{{"the loop size of moves into L1", 1 << 21 | 1}};
  Setting ub_padding{"the UB's padding value"}, l1_padding{"L1's padding value", 0};
  Setting nz_layout{"the layout of moves into NZ"}, matrices{"fixpipe's count of matrices"};
  Setting channels{"fixpipe's row stride"}, scale{"fixpipe's scale"};
  Setting scales_address{"the address of fixpipe's scales"};
  Setting mask_halves[2] = {{"the vector mask"}, {"the vector mask"}};
  Setting squeezed_total{"the AR register"};
  int squeezed_last = 0;
  int64_t merged_counts = 0;

  Mutex mutexes[32];
  std::map<std::array<int, 3>, Clock> flags;  // those that are set, by their two pipes and id
  std::deque<Clock> signals[32];              // from the other cores of the block
  int arrivals[16] = {}, waits[16] = {}, barrier_modes[16] = {};
  std::map<uint64_t, std::pair<uint64_t, uint32_t>>
      stores;  // MTE3's ranges of GM, with their times
};

struct Block {
  Block(int index, bool has_cube, int vector_count);

  const int index, vector_count;
  std::optional<Core> cores[3];
  Buffer l1, l0a, l0b, l0c, scales_a, scales_b, bias, fix_buffer;
  std::vector<bool> unit_flags;  // one for each fractal of L0C
  Clock unit_clocks[2]{};        // of the last product and the last move that turned them over
  Clock barrier_clocks[16]{};
};

// The core that is running, and all the blocks of its launch.
extern Core* core;
extern std::deque<Block> blocks;

// Lets the other cores run until `is_ready`.
void wait_until(const std::function<bool()>& is_ready, const char* what, int id);

// Checks that the running core has left no flag set and no mutex held.
void require_clean_exit();

}  // namespace chip
