// matmul and matmul_acc.
#include "host/core.h"

namespace pypto {
namespace {

// The cube ignores what a tile declares: it takes every pitch from the product's own extents.
Tile as_compact(Tile tile, int64_t rows, int64_t cols) {
  tile.type.compact = 1;
  tile.valid_rows = rows;
  tile.valid_cols = cols;
  return tile;
}

void run_product(Core& core, const Tile& dst, const Tile* acc, const Tile& left, const Tile& right,
                 const Tile* bias) {
  const int64_t m = left.valid_rows, k = left.valid_cols, n = right.valid_cols;
  if (m == 0 || k == 0 || n == 0) return;
  const Source a = core.read(as_compact(left, m, k), m, k);
  const Source b = core.read(as_compact(right, k, n), k, n);
  Product product{a.view, b.view, acc != nullptr, a.is_stable && b.is_stable, {}};
  if (bias) {
    const View row = core.read(*bias, 1, n).view;
    product.bias.assign(row.begin(), row.end());
  }
  const Tile target = as_compact(dst, m, n);
  if (acc && acc->address != dst.address) {
    const View sums = core.read(as_compact(*acc, m, n), m, n).view;
    copy(core.write(target, m, n), sums);
  }
  core.assign(target, std::move(product));
}

}  // namespace

void matmul(Core& core, TileRef dst, TileRef left, TileRef right, Operand bias, AccPhase) {
  run_product(core, *dst, nullptr, *left, *right, bias.tile);
}

void matmul_acc(Core& core, TileRef dst, TileRef acc, TileRef left, TileRef right, AccPhase) {
  run_product(core, *dst, &*acc, *left, *right, nullptr);
}

}  // namespace pypto
