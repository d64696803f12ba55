// The state of a launch, of one block, and of one core, as the ops see it.
#pragma once

#include <vector>

#include "host/buffer.h"
#include "host/kernel.h"

namespace pypto {

// A pointer argument, with the limits of the allocation that it points into.
struct Argument {
  char* data;
  char* begin;
  char* end;
};

struct Launch {
  const Kernel& kernel;
  int64_t block_count;
  const Argument* arguments;
  const int64_t* scalars;
  std::vector<bool> is_stable;  // per argument: nothing writes to its allocation
};

constexpr int kVectorCores = 2;
constexpr int kCrossCoreIds = 16;

// Cross-core signals that have been sent and not yet waited for.
struct Signals {
  int64_t to_cube[kVectorCores][kCrossCoreIds];
  int64_t to_vector[kVectorCores][kCrossCoreIds];
  int64_t between_vectors[kVectorCores][kVectorCores][kCrossCoreIds];  // receiver, sender
};

// One cube core and two vector cores. Each thread has one, and runs blocks on it in turn.
struct Block {
  Buffer ub[kVectorCores] = {{"UB", 248 << 10}, {"UB", 248 << 10}};
  Buffer cube[6] = {{"L1", 512 << 10},           {"L0A", 64 << 10},
                    {"L0B", 64 << 10},           {"L0C", 256 << 10},
                    {"the bias table", 4 << 10}, {"the fixpipe buffer", 4 << 10}};
  Signals signals;
  int64_t index;
  int64_t signal_count;  // sets and waits so far: a round without any is a deadlock
};

class Core {
 public:
  const Launch& launch;
  Block& block;
  bool is_cube;
  int subblock;

  // The same block, seen from one of its vector cores.
  Core vector(int which) const { return {launch, block, false, which}; }

  Buffer& buffer(const Tile& tile) const;
  // The tile's valid shape, where its declaration puts it.
  View view(const Tile& tile) const;
  // As `view`, for another part, which must fit in the tile's shape.
  View view(const Tile& tile, int64_t rows, int64_t cols, int64_t row = 0, int64_t col = 0) const;

  Source read(const Tile& tile, int64_t rows, int64_t cols, int64_t row = 0, int64_t col = 0) const;
  View write(const Tile& tile, int64_t rows, int64_t cols) const;

  // The part of a tensor that a tile of `rows` x `cols` covers, checked against its bounds.
  Source window(const Tensor& tensor, Indices offsets, Indices order, int64_t rows,
                int64_t cols) const;
  char* element(const Tensor& tensor, int64_t offset) const;

 private:
  char* locate(Pointer pointer, __int128 first_byte, __int128 end_byte) const;
};

}  // namespace pypto
