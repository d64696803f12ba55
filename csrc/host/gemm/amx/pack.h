// Puts an operand into the form that AMX reads. Operands here have K as their columns.
//
// A *square* is what one of the unit's registers holds: 16 x 16 words, each a pair of bf16 or four
// int8. A *strip* is 32 of an operand's rows, laid out [chunk of K][piece][half], a square each.
//
// The unit multiplies neither fp32 nor fp16. So such a value is cut into bf16 *pieces* whose sum is
// exactly that value: three for fp32, and two for fp16.
#pragma once

#include "host/base/storage.h"
#include "host/base/view.h"

namespace pypto::amx {

constexpr int64_t kSquareLines = 16, kLineBytes = 64, kSquareBytes = kSquareLines * kLineBytes;
constexpr int64_t kStripRows = 2 * kSquareLines;

constexpr int pieces_of(DataType dtype) {
  return dtype == DataType::FP32 ? 3 : dtype == DataType::FP16 ? 2 : 1;
}
constexpr int64_t chunk_depth(DataType dtype) { return dtype == DataType::INT8 ? 64 : 32; }
constexpr int64_t chunk_bytes(DataType dtype) { return 2 * kSquareBytes * pieces_of(dtype); }

inline int64_t chunks_in(const View& operand) {
  return round_up(operand.cols, chunk_depth(operand.dtype)) / chunk_depth(operand.dtype);
}
inline int64_t strip_bytes(const View& operand) {
  return chunks_in(operand) * chunk_bytes(operand.dtype);
}
inline int64_t bytes_of_strips(const View& operand) {
  return round_up(operand.rows, kStripRows) / kStripRows * strip_bytes(operand);
}

// The binary exponents of the least and the greatest of some values, leaving out zeros.
struct Exponents {
  int least = 0, most = 0;
};

// Whether pieces give the right product. They do not if one could be subnormal, which the unit
// treats as zero, or infinite, which times a zero piece gives NaN.
constexpr bool can_multiply_in_pieces(Exponents a, Exponents b) {
  return std::min({a.least, b.least, a.least + b.least}) >= -100 &&
         std::max({a.most, b.most, a.most + b.most}) <= 120;
}

// An operand's rows become either the rows of the sums or their lanes. For `Lanes`, a square has
// one line for each word along K.
enum class Role { Rows, Lanes };

// Packs `operand` into strips, padded with zeros. Returns its exponents if it is cut into pieces.
Exponents pack(char* strips, const View& operand, Role role, Storage& scratch);

}  // namespace pypto::amx
