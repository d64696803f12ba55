// Memory, with checks of bounds and of order. Instructions run at once and in program order, while
// vector clocks keep track of which of them the chip would have kept in that order.
#pragma once

#include <array>
#include <cstdint>
#include <utility>
#include <vector>

#include "operands.h"

namespace chip {

constexpr int kPipes = 8, kBlockBytes = 32;

// How many instructions are known to have finished, for each pipe of a block's three cores.
using Clock = std::array<uint32_t, 3 * kPipes>;
void join(Clock& clock, const Clock& other);

struct Pipe {
  Clock known{};
  uint32_t issued = 0;
};

// Makes the next accesses those of a new instruction. `in_order` is false if a later instruction
// of the same pipe may overtake its writes.
void issue(pipe_t, bool in_order = true);
// What is known once all that a pipe of the running core has been given has finished.
Clock after(pipe_t);
void acquire(pipe_t, const Clock&);
const char* name_of(pipe_t);

class Buffer {
 public:
  // `owner` is the place of the core that reads it. `spare` bytes after the end are read-only.
  Buffer(const char* name, int64_t size, int owner = 0, int64_t spare = 0)
      : name_(name), owner_(owner), size_(size), spare_(spare) {}

  const uint8_t* read(int64_t address, int64_t count);
  uint8_t* write(int64_t address, int64_t count);
  // As `read`, for bytes that may go unused, so their order does not matter.
  const uint8_t* peek(int64_t address, int64_t count);
  void release() { bytes_ = std::vector<uint8_t>(), history_ = std::vector<History>(); }

 private:
  // The last accesses of a 32-byte block.
  struct History {
    uint32_t written_at, read_at[kPipes];
    uint8_t writer;
    bool in_order;
  };

  void require_written(const History&, int64_t block, const char* verb) const;

  const char* name_;
  int owner_;
  int64_t size_, spare_;
  std::vector<uint8_t> bytes_;
  std::vector<History> history_;
};

// The start and end of each allocation that the launch was given.
extern std::vector<std::pair<uint64_t, uint64_t>> allocations;

uint8_t* global(uint64_t address, int64_t count);
// Writes to GM, or adds to it if the control register says so.
void store_global(uint64_t address, const uint8_t* bytes, int64_t count);

}  // namespace chip
