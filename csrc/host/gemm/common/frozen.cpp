#include "host/gemm/common/frozen.h"

namespace pypto {
namespace {

thread_local FrozenWeights in_use;

}  // namespace

View FrozenWeight::view() const {
  const DataType narrow = is_bf16 ? DataType::BF16 : DataType::FP16;
  return {data,
          bytes_per_element == 4 ? DataType::FP32 : narrow,
          depth,
          width,
          by_columns ? depth : width,
          by_columns != 0};
}

FrozenWeights frozen_weights() { return in_use; }

std::optional<FrozenPart> find_frozen(FrozenWeights weights, const View& operand, bool for_amx) {
  for (const FrozenWeight* weight = weights.first; weight != weights.first + weights.count;
       ++weight) {
    if (weight->is_for_amx != for_amx || weight->depth != operand.rows ||
        operand.data < weight->data)
      continue;
    const int64_t column_bytes =
        weight->bytes_per_element * (weight->by_columns ? weight->depth : 1);
    if (operand.data - weight->data > (weight->width - operand.cols) * column_bytes) continue;
    const int64_t column = (operand.data - weight->data) / column_bytes;
    if (column % kFractal == 0 &&
        weight->view().part(0, column, operand.rows, operand.cols) == operand)
      return FrozenPart{weight->packed, column};
  }
  return std::nullopt;
}

extern "C" void pypto_use_frozen(const FrozenWeight* weights, int64_t count) {
  in_use = {weights, count};
}

}  // namespace pypto
