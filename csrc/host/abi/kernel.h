// The header that every generated kernel includes. It is kept light, so that kernels build fast.
#pragma once

#include "host/abi/ops.h"
#include "host/abi/pipes.h"

namespace pypto {

constexpr unsigned kTicksPerCheck = 1024;
__attribute__((cold)) void stop_if_asked(Core& core);

// One core's run of a kernel. Its variables are members, so that it can stop at a cross-core wait.
class Program {
 public:
  explicit Program(Core& owner) : core(owner) {}
  virtual ~Program() = default;

  // Runs until the end (true), or until it must wait for another core (false).
  virtual bool resume() = 0;

  int site = -1;       // the statement being run, for error messages
  int64_t size = 0;    // in bytes, with the kernel's variables
  int64_t thread = 0;  // tells the simulator's events apart: see run_threads

 protected:
  Core& core;
  int stage = 0;
  Turn turn = Turn::now;

  // Each iteration of a loop starts with this, so that an endless one can be stopped.
  PYPTO_INLINE void tick() {
    if (++ticks_ % kTicksPerCheck == 0) stop_if_asked(core);
  }

 private:
  unsigned ticks_ = 0;
};

using ProgramFactory = Program* (*)(Core&);

template <class P>
Program* create(Core& core) {
  Program* const program = new P(core);
  program->size = sizeof(P);
  return program;
}

struct Kernel {
  ProgramFactory cube, vector;  // null for a kind of core that takes no part
  int pointer_count, scalar_cells;
  const bool *read, *written;  // per pointer parameter
  bool synchronizes_blocks;
  bool is_repeatable;  // it neither prints nor adds to memory
  bool is_recordable;  // see base/step.h
  bool* is_needed;     // per site: its write must not be elided (see chip/elided_stores.h)
};

// Launch values

int64_t integer_argument(const Core& core, int64_t cell);
float real_argument(const Core& core, int64_t cell);
bool is_null(const Core& core, Pointer pointer);
int64_t address_of(const Core& core, Pointer pointer);
int64_t block_idx(const Core& core);
int64_t block_num(const Core& core);
int64_t subblock_idx(const Core& core);
int64_t subblock_num(const Core& core);
int64_t kept_bytes(const Core& core);

// Scalar operations that could trap or go out of bounds

inline int64_t checked_index(int64_t index, int64_t count) {
  if (index < 0 || index >= count) {
    fail(FaultKind::OutOfBounds, kNoArgument, "index %ld is outside 0 to %ld", index, count - 1);
  }
  return index;
}

template <int64_t N>
TileRef slot(Tile (&group)[N], int64_t index) {
  return TileRef(&group[checked_index(index, N)]);
}

inline void check_range(int64_t start, int64_t stop, int64_t step) {
  if (step <= 0 && start != stop) {
    fail(FaultKind::Invalid, kNoArgument, "a run-time loop step must be positive, got %ld", step);
  }
}

template <class T>
T quotient(T a, T b) {
  if (b == 0) fail(FaultKind::Invalid, kNoArgument, "division by zero");
  return T(-1) < 0 && b == T(-1) ? T(0 - a) : T(a / b);  // the lowest value over -1 would trap
}

template <class T>
T modulo(T a, T b) {
  return T(a - quotient(a, b) * b);
}

template <class T>
T smaller(T a, T b) {
  return b < a ? b : a;
}

template <class T>
T larger(T a, T b) {
  return a < b ? b : a;
}

inline Pointer advance(Pointer pointer, int64_t bytes) {
  return {pointer.argument, pointer.offset + bytes};
}

// Ops that touch no data

void print_values(Core& core, std::initializer_list<Scalar> values);

inline void trap(Core&) { fail(FaultKind::Trap, kNoArgument, "the kernel called pl.trap()"); }

inline Scalar valid_size(Core&, TileRef tile, int64_t axis) {
  return integer(axis ? tile->valid_cols : tile->valid_rows);
}

inline void retype(Core&, TileRef view, TileRef tile, Indices shape) {
  view->address = tile->address;
  view->mutexes = tile->mutexes;
  view->id = tile->id;
  view->valid_rows = shape.begin()[0];
  view->valid_cols = shape.begin()[1];
}

// Hooks for the simulator
//
// Starts an op's event in the trace. `value` is the id of a flag or mutex. A program that has
// waits calls `issue` instead.

void begin_op(Core& core, PipeType pipe, std::uint32_t mutexes, int64_t value);
void trace_inexact_division(Core& core);
// Returns `index`, and reports a hazard if it is outside its axis.
int64_t traced_index(Core& core, int64_t index, int64_t size, int axis);

// Divides, and reports it if the device's result differs from Python's.
template <class T>
T traced_division(Core& core, T (*function)(T, T), T a, T b) {
  if ((a < T(1)) != (b < T(1)) && modulo(a, b) != 0) trace_inexact_division(core);
  return function(a, b);
}

}  // namespace pypto
