// All that a generated kernel includes. It is kept light, since every kernel compiles it.
#pragma once

#include "host/types.h"

namespace pypto {

class Core;

// One core's run of a kernel. Its variables are members, so that it can stop at a cross-core wait.
class Program {
 public:
  explicit Program(Core& owner) : core(owner) {}
  virtual ~Program() = default;

  // Runs until the end (true), or until it must wait for another core (false).
  virtual bool resume() = 0;

  int site = -1;  // the statement being run, for error messages

 protected:
  Core& core;
  int stage = 0;
};

using ProgramFactory = Program* (*)(Core&);

template <class P>
Program* create(Core& core) {
  return new P(core);
}

struct Kernel {
  ProgramFactory cube, vector;  // null for a kind of core that takes no part
  int pointer_count;
  const bool* written;  // per pointer parameter
  bool synchronizes_blocks;
};

// Launch values

int64_t integer_argument(const Core& core, int64_t cell);
float real_argument(const Core& core, int64_t cell);
bool is_null(const Core& core, Pointer pointer);
int64_t block_idx(const Core& core);
int64_t block_num(const Core& core);
int64_t subblock_idx(const Core& core);
int64_t subblock_num(const Core& core);

// Scalar operations that could trap or stray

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

// For the simulator. `value` is the id of a flag or mutex.

void begin_op(Core& core, PipeType pipe, std::uint32_t mutexes, int64_t value);
void note_inexact_division(Core& core);

// Notes a division whose result on the device is not what it would be in Python.
template <class T>
T watched(Core& core, T (*function)(T, T), T a, T b) {
  if ((a < T(1)) != (b < T(1)) && modulo(a, b) != 0) note_inexact_division(core);
  return function(a, b);
}

// The ops. Their arguments follow pypto_ops/ir/ops, and `{}` stands for None.

void load(Core& core, TileRef dst, const Tensor& src, Indices offsets, Indices order);
void store(Core& core, const Tensor& dst, TileRef src, Indices offsets, ReluPreMode relu,
           Operand scale, Indices order, AtomicType atomic, STPhase phase);
void move(Core& core, TileRef dst, TileRef src, Indices offset, AccToVecMode mode, ReluPreMode relu,
          Operand scale, STPhase phase);
void insert(Core& core, TileRef dst, TileRef src, Indices offset);
void set_validshape(Core& core, TileRef tile, Indices shape);
void subview(Core& core, TileRef view, TileRef tile, Indices start, Indices stop);
Scalar getval(Core& core, const Tensor& tensor, int64_t offset);
Scalar getval(Core& core, TileRef tile, int64_t offset);
void setval(Core& core, const Tensor& tensor, int64_t offset, Scalar value);
void setval(Core& core, TileRef tile, int64_t offset, Scalar value);

void matmul(Core& core, TileRef dst, TileRef left, TileRef right, Operand bias, AccPhase phase);
void matmul_acc(Core& core, TileRef dst, TileRef acc, TileRef left, TileRef right, AccPhase phase);

namespace op {
enum Unary { abs, neg, relu, exp, log, sqrt, rsqrt, recip };
enum Binary { add, sub, mul, div, maximum, minimum };
enum Compare { eq, ne, lt, le, gt, ge };
enum Axis { row, col };
}  // namespace op

void unary(Core& core, op::Unary function, TileRef out, TileRef src);
void binary(Core& core, op::Binary function, TileRef out, TileRef left, Operand right);
void compare(Core& core, op::Compare function, TileRef mask, TileRef left, Operand right);
void select(Core& core, TileRef out, TileRef mask, TileRef left, Operand right, TileRef scratch);
void expands(Core& core, TileRef out, Scalar value);
void cast(Core& core, TileRef out, TileRef src, RoundMode mode);

void reduce(Core& core, op::Axis axis, op::Binary function, TileRef out, TileRef src,
            TileRef scratch);
void expand(Core& core, op::Axis axis, op::Binary function, TileRef out, TileRef src, TileRef line);
void fillpad(Core& core, TileRef out, TileRef src, FillPadMode mode);
void fill_index(Core& core, TileRef out, int64_t start);
void transpose(Core& core, TileRef out, TileRef src);

void set_cross_core(Core& core, PipeType pipe, int64_t id, CrossCoreSyncMode mode);
// These return false if the signal has not come yet, and are then called again.
bool wait_cross_core(Core& core, PipeType pipe, int64_t id, CrossCoreSyncMode mode);
bool sync_all(Core& core, SyncCoreType type);

}  // namespace pypto
