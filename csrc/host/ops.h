// The ops. Their arguments follow pypto_ops/ir/ops, and `{}` stands for None.
#pragma once

#include "host/types.h"

namespace pypto {

class Core;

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
