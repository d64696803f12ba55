#include "host/gemm/simd/pack.h"

#include "host/gemm/simd/microkernel.h"

namespace pypto {
namespace {

int64_t depth_in_words(const View& operand) {
  const int64_t per_word = elements_per_word(operand.dtype);
  return round_up(operand.cols, per_word) / per_word;
}

// Packs an operand whose K runs across its lines, by interleaving as many lines as a word has
// elements.
template <class Element>
void interleave_lines(const View& panels, const View& operand) {
  constexpr int kJoined = 4 / sizeof(Element);
  using Narrow = Vector<Element, kLanes * sizeof(Element)>;
  const int64_t line_bytes = operand.line_bytes(), panel_stride = panels.panel_stride;
  const int64_t panel_log2 = panels.panel_log2, within = panels.panel_width() - 1;
  for (int64_t word = 0; word < panels.lines(); ++word) {
    const char* const first = operand.at(kJoined * word, 0);
    const int64_t present = operand.lines() - kJoined * word;
    char* const to = panels.at(word, 0);
    for_each_vector<kLanes>(operand.length(), [&](int64_t i, int64_t count) PYPTO_LAMBDA {
      Words joined = {};
      PYPTO_UNROLL
      for (int line = 0; line < kJoined; ++line) {
        if (line >= present) continue;
        const char* const from = first + line * line_bytes + i * sizeof(Element);
        __builtin_prefetch(from + 16 * line_bytes);
        joined |= extend(load_bytes<Narrow>(from, count * sizeof(Element))) << 32 / kJoined * line;
      }
      store_bytes(to + 4 * ((i >> panel_log2) * panel_stride + (i & within)), joined);
    });
  }
}

void pack_into(View to, const View& operand, Storage& scratch) {
  if (elements_per_word(operand.dtype) == 1) {
    to.dtype = compute_type(operand.dtype);
    copy(to.transposed(), operand);
  } else if (operand.by_columns && operand.is_linear()) {
    const bool has_pairs = elements_per_word(operand.dtype) == 2;
    (has_pairs ? interleave_lines<std::uint16_t> : interleave_lines<std::uint8_t>)(to, operand);
  } else {
    copy(to.transposed(), as_word_rows(operand, scratch));
  }
}

}  // namespace

DataType compute_type(DataType dtype) {
  if (dtype == DataType::BF16 && kHasBf16Dots) return dtype;
  if (dtype == DataType::INT8 && kHasInt8Dots) return dtype;
  return is_float(dtype) ? DataType::FP32 : DataType::INT32;
}

bool has_word_rows(const View& operand) {
  const int64_t per_word = elements_per_word(operand.dtype);
  return !operand.by_columns && operand.dtype == compute_type(operand.dtype) &&
         operand.cols % per_word == 0 && operand.line_stride % per_word == 0 &&
         (operand.is_linear() || (operand.skip == 0 && operand.line_bytes() == kBlockBytes));
}

View as_word_rows(const View& operand, Storage& scratch) {
  if (!has_word_rows(operand)) return copy_word_rows(operand, scratch);
  const int64_t depth = depth_in_words(operand), per_word = elements_per_word(operand.dtype);
  if (operand.is_linear())
    return {operand.data, DataType::UINT32, operand.rows, depth, operand.line_stride / per_word};
  return View::paneled(operand.data, DataType::UINT32, operand.rows, depth, kGroupWords,
                       operand.panel_stride / operand.line_stride);
}

View copy_word_rows(const View& operand, Storage& scratch) {
  const DataType dtype = compute_type(operand.dtype);
  const int64_t depth = depth_in_words(operand), per_word = elements_per_word(dtype);
  // An odd number of cache lines keeps the rows out of one another's cache sets.
  const int64_t stride = round_up(depth, kWordsPerCacheLine) | kWordsPerCacheLine;
  const View words{scratch.reserve(operand.rows * stride * 4), DataType::UINT32, operand.rows,
                   depth, stride};
  for (int64_t row = 0; operand.cols % per_word && row < words.rows; ++row)
    store_bytes(words.at(row, depth - 1), 0);
  copy({words.data, dtype, operand.rows, operand.cols, stride * per_word}, operand);
  return words;
}

int64_t packed_bytes(const View& operand) {
  return round_up(operand.rows, kLanes) * depth_in_words(operand) * 4;
}

void pack_panels(char* panels, const View& operand, Storage& scratch) {
  const int64_t depth = depth_in_words(operand);
  int64_t first = full_panel_count(operand.rows) * kPanelLanes;
  if (first) {
    pack_into(View::paneled(panels, DataType::UINT32, depth, first, kPanelLanes, depth),
              operand.part(0, 0, first, operand.cols), scratch);
  }
  while (const int64_t lanes = next_panel_lanes(operand.rows - first)) {
    const View panel{panels + 4 * first * depth, DataType::UINT32, depth, lanes,
                     round_up(lanes, kLanes)};
    // Leftovers in the unused lanes could be subnormal, which is slow on some CPUs.
    for (int64_t word = 0; lanes % kLanes && word < depth; ++word)
      store_bytes(panel.at(word, panel.line_stride - kLanes), Words{});
    pack_into(panel, operand.part(first, 0, lanes, operand.cols), scratch);
    first += lanes;
  }
  if (compute_type(operand.dtype) != DataType::INT8) return;
  for (char *at = panels, *end = at + packed_bytes(operand); at != end; at += kVectorBytes)
    store_bytes(at, load_bytes<Words>(at) ^ kPlus128);
}

int64_t frozen_panel_bytes(const View& operand) {
  return round_up(operand.rows, kPanelLanes) * depth_in_words(operand) * 4;
}

void pack_frozen_panels(char* panels, const View& operand) {
  const int64_t depth = depth_in_words(operand);
  Storage scratch;
  for (int64_t first = 0; first < operand.rows; first += kPanelLanes) {
    const int64_t lanes = std::min(kPanelLanes, operand.rows - first);
    pack_into({panels + 4 * first * depth, DataType::UINT32, depth, lanes, kPanelLanes},
              operand.part(first, 0, lanes, operand.cols), scratch);
  }
}

}  // namespace pypto
