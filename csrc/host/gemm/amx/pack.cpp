#if defined(__AMX_TILE__)
#include "host/gemm/amx/pack.h"

#include "host/base/shuffle.h"

namespace pypto::amx {
namespace {

// The smallest and largest magnitudes seen, as bits without the sign. `least` holds its magnitude
// minus one, so that a zero wraps around and is ignored.
struct Extremes {
  Words least = ~Words{}, most = {};

  PYPTO_INLINE void track(Floats value) {
    const Words magnitude = Words(value) + Words(value), less = magnitude - 1;
    least = less < least ? less : least;
    most = magnitude > most ? magnitude : most;
  }

  Exponents exponents() const {
    return {int(_mm512_reduce_min_epu32(__m512i(least)) >> 24) - 127,
            int(_mm512_reduce_max_epu32(__m512i(most)) >> 24) - 127};
  }
};

// The high halves of two vectors' lanes, as pairs.
PYPTO_INLINE Words pair_up(Floats first, Floats second) {
  const __m512i high_halves = _mm512_set4_epi32(0x0f0e, 0x0b0a, 0x0706, 0x0302);
  return Words(
      _mm512_mask_shuffle_epi8(__m512i(second), 0x3333333333333333, __m512i(first), high_halves));
}

// A word pairs two elements that are 16 apart along K. That saves shuffles, and any order will do
// so long as both operands have it. The second lies `gap` bytes after the first.
template <class T, int Pieces>
PYPTO_INLINE void cut_lines(char* to, const char* from, int64_t stride, int64_t gap,
                            Extremes& extremes) {
  for (int line = 0; line < kSquareLines; ++line, from += stride, to += kLineBytes) {
    Floats first = load_lanes<T>(from), second = load_lanes<T>(from + gap);
    extremes.track(first);
    extremes.track(second);
    PYPTO_UNROLL
    for (int piece = 0; piece < Pieces - 1; ++piece) {
      // With the first piece rounded, the others are as often negative, and their errors cancel.
      const auto lead = [&](Floats x) { return Floats((Words(x) + 0x8000 * !piece) & 0xffff0000); };
      store_bytes(to + piece * 2 * kSquareBytes, pair_up(lead(first), lead(second)));
      first -= lead(first);
      second -= lead(second);
    }
    store_bytes(to + (Pieces - 1) * 2 * kSquareBytes, pair_up(first, second));
  }
}

// Each packer takes one chunk of K for 16 rows. `Across` means that K runs across the lines at
// `from`.
template <class T, int Pieces, bool Across, bool Transposes>
PYPTO_INLINE void pack_pieces(char* to, const char* from, int64_t stride, Extremes& extremes) {
  const int64_t gap = kSquareLines * (Across ? stride : sizeof(T));
  if (!Transposes) return cut_lines<T, Pieces>(to, from, stride, gap, extremes);
  alignas(kLineBytes) char transposed[2 * kSquareBytes];
  for (int half = 0; half < 2; ++half) {
    Square square;
    PYPTO_UNROLL
    for (int i = 0; i < kSquareLines; ++i)
      square.lines[i] = Words(load_lanes<T>(from + half * gap + i * stride));
    square.transposed().store(transposed + half * kSquareBytes, kLineBytes);
  }
  cut_lines<float, Pieces>(to, transposed, kLineBytes, kSquareBytes, extremes);
}

template <class T, bool Across, bool Transposes>
PYPTO_INLINE void pack_words(char* to, const char* from, int64_t stride) {
  constexpr int kJoined = 4 / sizeof(T);
  Square square;
  PYPTO_UNROLL
  for (Words& words : square.lines) {
    words = Across ? Words{} : load_bytes<Words>(from);
    PYPTO_UNROLL
    for (int line = 0; Across && line < kJoined; ++line) {
      words |= extend(load_bytes<Vector<T, kSquareLines * sizeof(T)> >(from + line * stride))
               << 32 / kJoined * line;
    }
    from += Across ? kJoined * stride : stride;
  }
  (Transposes ? square.transposed() : square).store(to, kLineBytes);
}

// Copies a partial block at an operand's edge, and pads it with zeros. The copy's lines are
// kEdgeStride bytes apart.
constexpr int64_t kEdgeStride = 2 * kLineBytes;
__attribute__((noinline)) void pad_edge(char* to, const View& part, int64_t lines) {
  const int64_t bytes = part.length() * size_of(part.dtype);
  for (int64_t line = 0; line < lines; ++line) {
    for (int64_t at = 0; at < kEdgeStride; at += kLineBytes) {
      const int64_t count =
          line < part.lines() ? std::clamp<int64_t>(bytes - at, 0, kLineBytes) : 0;
      store_bytes(to + line * kEdgeStride + at,
                  load_bytes<Words>(part.data + line * part.line_bytes() + at, count));
    }
  }
}

template <class T, DataType Type, bool Across, bool Transposes>
Exponents pack_strips(char* strips, const View& operand) {
  constexpr int64_t kDepth = chunk_depth(Type), kLines = Across ? kDepth : kSquareLines;
  constexpr int64_t kAlong = Across ? kSquareLines : kDepth;
  const int64_t lines = operand.lines(), length = operand.length(), bytes = strip_bytes(operand);
  const int64_t line_bytes = operand.line_bytes();
  alignas(kLineBytes) char edge[kLines * kEdgeStride];
  Extremes extremes;
  for (int64_t line = 0; line < lines; line += kLines) {
    for (int64_t position = 0; position < length; position += kAlong) {
      const int64_t row = Across ? position : line, k = Across ? line : position;
      char* const to = strips + row / kStripRows * bytes + k / kDepth * chunk_bytes(Type) +
                       row % kStripRows * kLineBytes;
      const char* from = operand.data + line * line_bytes + position * sizeof(T);
      int64_t stride = line_bytes;
      if (line + kLines > lines || position + kAlong > length) {
        pad_edge(edge,
                 operand.part(row, k, std::min(kSquareLines, operand.rows - row),
                              std::min(kDepth, operand.cols - k)),
                 kLines);
        from = edge, stride = kEdgeStride;
      }
      if constexpr (pieces_of(Type) > 1) {
        pack_pieces<T, pieces_of(Type), Across, Transposes>(to, from, stride, extremes);
      } else {
        pack_words<T, Across, Transposes>(to, from, stride);
      }
    }
  }
  return pieces_of(Type) > 1 ? extremes.exponents() : Exponents{};
}

template <class T, DataType Type>
Exponents pack_as(char* strips, const View& operand, Role role) {
  const bool transposes = operand.by_columns == (role == Role::Rows);
  if (operand.by_columns)
    return (transposes ? pack_strips<T, Type, true, true>
                       : pack_strips<T, Type, true, false>)(strips, operand);
  return (transposes ? pack_strips<T, Type, false, true>
                     : pack_strips<T, Type, false, false>)(strips, operand);
}

}  // namespace

Exponents pack(char* strips, const View& operand, Role role, Storage& scratch) {
  if (!operand.is_linear()) {
    const View linear{scratch.reserve(operand.rows * operand.cols * size_of(operand.dtype)),
                      operand.dtype,
                      operand.rows,
                      operand.cols,
                      operand.length(),
                      operand.by_columns};
    copy(linear, operand);
    return pack(strips, linear, role, scratch);
  }
  switch (operand.dtype) {
    case DataType::FP32:
      return pack_as<float, DataType::FP32>(strips, operand, role);
    case DataType::FP16:
      return pack_as<Fp16, DataType::FP16>(strips, operand, role);
    case DataType::BF16:
      return pack_as<std::uint16_t, DataType::BF16>(strips, operand, role);
    default:
      return pack_as<std::uint8_t, DataType::INT8>(strips, operand, role);
  }
}

}  // namespace pypto::amx
#endif
