#include "host/pack.h"

#include "host/microkernel.h"

namespace pypto {
namespace {

int64_t depth_in_words(const View& operand) {
  const int64_t per_word = elements_per_word(operand.dtype);
  return round_up(operand.cols, per_word) / per_word;
}

// For a bf16 operand whose K runs across its lines: joins each two lines into one of pairs.
void interleave_lines(const View& panels, const View& operand) {
  for (int64_t word = 0; word < panels.lines(); ++word) {
    const char* even = operand.at(2 * word, 0);
    const char* odd = even + operand.line_bytes();
    const bool has_odd = 2 * word + 1 < operand.lines();
    for_each_vector<kLanes>(operand.length(), [&](int64_t i, int64_t count) {
      Words pairs = extend(load_bytes<HalfWords>(even + 2 * i, 2 * count));
      if (has_odd) pairs |= extend(load_bytes<HalfWords>(odd + 2 * i, 2 * count)) << 16;
      store_bytes(panels.at(word, i), pairs);
    });
  }
}

}  // namespace

DataType compute_type(DataType dtype) {
  if (dtype == DataType::BF16 && kHasBf16Pairs) return dtype;
  return is_float(dtype) ? DataType::FP32 : DataType::INT32;
}

View as_word_rows(const View& operand, Storage& scratch) {
  const DataType dtype = compute_type(operand.dtype);
  const int64_t depth = depth_in_words(operand), per_word = elements_per_word(dtype);
  const bool has_whole_words = operand.cols % per_word == 0 && operand.line_stride % per_word == 0;
  if (operand.is_row_major() && operand.dtype == dtype && has_whole_words) {
    return {operand.data, DataType::UINT32, operand.rows, depth, operand.line_stride / per_word};
  }
  // The extra cache line keeps the rows out of one another's cache sets.
  const int64_t stride = round_up(depth, kWordsPerCacheLine) + kWordsPerCacheLine;
  const View words{scratch.reserve(operand.rows * stride * 4), DataType::UINT32, operand.rows,
                   depth, stride};
  for (int64_t row = 0; row < words.rows; ++row) store_bytes(words.at(row, depth - 1), 0);
  copy({words.data, dtype, operand.rows, operand.cols, stride * per_word}, operand);
  return words;
}

int64_t packed_bytes(const View& operand) {
  return round_up(operand.rows, kPanelLanes) * depth_in_words(operand) * 4;
}

void pack_panels(char* panels, const View& operand, Storage& scratch) {
  const int64_t depth = depth_in_words(operand);
  View to = View::paneled(panels, DataType::UINT32, depth, operand.rows, kPanelLanes, depth);
  if (const int64_t used = operand.rows % kLanes) {
    // Leftovers in the unused lanes could be subnormal, which is slow on some CPUs.
    for (int64_t word = 0; word < depth; ++word)
      store_bytes(to.at(word, operand.rows - used), Words{});
  }
  if (elements_per_word(operand.dtype) == 1) {
    to.dtype = compute_type(operand.dtype);
    copy(to.transposed(), operand);
  } else if (operand.by_columns && operand.is_unbroken()) {
    interleave_lines(to, operand);
  } else {
    copy(to.transposed(), as_word_rows(operand, scratch));
  }
}

}  // namespace pypto
