#include "host/loop.h"

#include "host/core.h"

namespace pypto {

bool open_loop(Core& core, LoopOperand* operands, int count) {
  const Tile& model =
      *std::find_if(operands, operands + count, [](auto& x) { return x.writes; })->tile;
  const int64_t rows = model.valid_rows, cols = model.valid_cols;
  const auto rows_of = [&](const LoopOperand& x) {
    return x.shape == LoopOperand::kPerColumn ? 1 : rows;
  };
  const auto cols_of = [&](const LoopOperand& x) {
    return x.shape == LoopOperand::kPerRow ? 1 : cols;
  };
  const char *begins[kMostLoopOperands], *ends[kMostLoopOperands];
  for (int i = 0; i < count; ++i) {
    const LoopOperand& x = operands[i];
    const Tile& tile = *x.tile;
    if (x.writes && (tile.valid_rows != rows || tile.valid_cols != cols)) return false;
    if (rows_of(x) > tile.type.rows || cols_of(x) > tile.type.cols) return false;
    const View view = core.view(tile, rows_of(x), cols_of(x));
    begins[i] = view.begin();
    ends[i] = view.end();
    for (int j = 0; j < i; ++j) {
      if ((x.writes || operands[j].writes) && begins[i] < ends[j] && begins[j] < ends[i])
        return false;
    }
  }
  for (LoopOperand* x = operands; x != operands + count; ++x) {
    if (!x->reads) continue;
    const View view = core.read(*x->tile, rows_of(*x), cols_of(*x)).view;
    const int64_t step = x->shape == LoopOperand::kPerRow ? size_of(view.dtype) : view.line_bytes();
    x->from = {view.data, x->shape == LoopOperand::kPerColumn ? 0 : step};
  }
  for (LoopOperand* x = operands; x != operands + count; ++x) {
    if (!x->writes) continue;
    const View view = core.write(*x->tile, rows, cols);
    x->to = {view.data, view.line_bytes()};
  }
  return true;
}

Lines<char> open_store(Core& core, const Tensor& dst, TileRef src, Indices offsets, Indices order) {
  const View target = core.window(Use::Write, dst, offsets, order, *src).view;
  return {target.data, target.line_bytes()};
}

}  // namespace pypto
