#include "host/ops/fused_loop.h"

#include "host/base/step.h"
#include "host/chip/core.h"

namespace pypto {
namespace {

// A recorded loop's settings. Its constants follow.
struct RecordedLoop {
  LoopBody body;
  int64_t rows, cols, line_count;
};

void play_loop(const View* views, const void* settings) {
  const auto* const loop = static_cast<const RecordedLoop*>(settings);
  Lines lines[2 * kMostLoopOperands];
  for (int64_t i = 0; i < loop->line_count; ++i) lines[i] = {views[i].data, views[i].line_stride};
  loop->body({loop->rows, loop->cols, lines, reinterpret_cast<const float*>(loop + 1)});
}

}  // namespace

bool open_loop(Core& core, LoopOperand* operands, int count, bool* is_needed) {
  const Tile& shape_source =
      *std::find_if(operands, operands + count, [](auto& x) { return x.sets_extent; })->tile;
  const int64_t rows = shape_source.valid_rows, cols = shape_source.valid_cols;
  if (rows == 0 || cols == 0) return false;
  const auto rows_of = [&](const LoopOperand& x) {
    return x.shape == LoopOperand::kPerColumn ? 1 : rows;
  };
  const auto cols_of = [&](const LoopOperand& x) {
    return x.shape == LoopOperand::kPerRow ? 1
           : x.shape == LoopOperand::kBits ? (cols + 7) / 8
                                           : cols;
  };
  Hull hulls[kMostLoopOperands];
  bool elides[kMostLoopOperands];
  for (int i = 0; i < count; ++i) {
    const LoopOperand& x = operands[i];
    const Tile& tile = *x.tile;
    if (x.sets_extent && (tile.valid_rows != rows || tile.valid_cols != cols)) return false;
    if (rows_of(x) > tile.type.rows || cols_of(x) > tile.type.cols) return false;
    elides[i] = core.launch.can_restart && x.shape != LoopOperand::kPerRow &&
                !__atomic_load_n(is_needed + i, __ATOMIC_RELAXED);
    if (x.shape == LoopOperand::kBits && !elides[i]) return false;
    hulls[i] = core.view(tile, rows_of(x), cols_of(x)).hull();
    for (int j = 0; j < i; ++j) {
      if ((x.writes || operands[j].writes) && hulls[i].overlaps(hulls[j])) return false;
    }
  }
  const auto step_of = [](const LoopOperand& x, const View& view) {
    return x.shape == LoopOperand::kPerRow ? size_of(view.dtype) : view.line_bytes();
  };
  for (LoopOperand* x = operands; x != operands + count; ++x) {
    if (!x->reads) continue;
    const View view = core.read(*x->tile, rows_of(*x), cols_of(*x)).view;
    x->from = {view.data, x->shape == LoopOperand::kPerColumn ? 0 : step_of(*x, view)};
  }
  for (int i = 0; i < count; ++i) {
    LoopOperand& x = operands[i];
    if (x.writes && elides[i]) {
      core.elide_write(*x.tile, rows, cols_of(x), is_needed + i);
    } else if (x.writes) {
      const View view = core.write(*x.tile, rows, cols_of(x));
      x.to = {view.data, step_of(x, view)};
    }
  }
  return true;
}

Lines open_store(Core& core, const Tensor& dst, TileRef src, Indices offsets, Indices order) {
  const View target = core.window(Use::Write, dst, offsets, order, *src).view;
  return {target.data, target.line_bytes()};
}

Lines open_insert(Core& core, TileRef block, TileRef fractals, TileRef source, Indices shape,
                  Indices offset) {
  const int64_t rows = source->valid_rows, cols = source->valid_cols;
  const Indices present = {fractals->valid_rows, fractals->valid_cols};
  const int64_t* const inserted = (shape.size() ? shape : present).begin();
  if (!core.may_elide() || block->type.placement != Placement::Linear ||
      fractals->valid_rows < rows || fractals->valid_cols < cols || inserted[0] != rows ||
      inserted[1] != cols) {
    return {};
  }
  core.elide_write(*fractals, rows, cols, core.flag_of_site());
  if (shape.size()) set_validshape(core, fractals, shape);
  const View target = core.write(*block, rows, cols, offset.begin()[0], offset.begin()[1]);
  return {target.data, target.line_bytes()};
}

void run_loop(TileRef shape_source, std::initializer_list<Lines> lines,
              std::initializer_list<float> constants, LoopBody body) {
  const int64_t rows = shape_source->valid_rows, cols = shape_source->valid_cols;
  if (!recorder) return body({rows, cols, lines.begin(), constants.begin()});
  // Each operand lies in one memory, so its first byte tells which.
  std::vector<View> views;
  for (const Lines& x : lines) views.emplace_back(x.data, DataType::UINT8, 1, 1, x.stride);
  const RecordedLoop loop{body, rows, cols, int64_t(views.size())};
  std::vector<float> settings(sizeof(loop) / sizeof(float));
  std::memcpy(settings.data(), &loop, sizeof(loop));
  settings.insert(settings.end(), constants);
  record(play_loop, views.data(), views.size(), settings.data(), settings.size() * sizeof(float));
}

}  // namespace pypto
