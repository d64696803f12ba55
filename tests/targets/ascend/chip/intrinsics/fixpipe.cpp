// Moves out of L0C, from the three pages on Fixpipe and those on its features.
#include <cmath>

#include "fractals.h"

using namespace chip;

namespace {

struct Move {
  InL0C src;
  Type type;  // of the destination
  int64_t n, m, dst_stride, src_stride;
  int unit_flag;
  uint64_t quant;
  int relu;
  bool splits, to_nd, to_dn;

  // The columns of a fractal of an NZ destination. Bytes are merged into 32.
  int width() const { return splits ? 8 : size_of(type) == 1 ? 32 : 16; }
};

// Whether a mode of quantization converts between these dtypes.
bool converts(uint64_t quant, Type from, Type to) {
  if (quant == NoQuant) return from == to;
  static const Type kTo[] = {F16, BF16, F16, S8, BF16, S8, F16, BF16, F32, E4M3, HIF8};
  const uint64_t mode = quant >= VDEQF16 ? quant - VDEQF16 + DEQF16 : quant;
  return from == (mode >= DEQF16 && mode <= QS322BF16_PRE ? S32 : F32) &&
         kTo[mode - 1] == (to == U8 ? S8 : to);
}

void start(const Move& move) {
  issue(PIPE_FIX);
  REQUIRE(converts(move.quant, move.src.type, move.type),
          "fixpipe's mode %lu does not turn %s into %s", move.quant, name_of(move.src.type),
          name_of(move.type));
  require_multiple("fixpipe: the address in L0C", move.src.address, 64);
  require_range("fixpipe: nSize", move.n, 0, 4095);
  require_range("fixpipe: mSize", move.m, 0, move.to_nd ? 8192 : 65535);
  require_range("fixpipe: dstStride", move.dst_stride, 1, UINT32_MAX);
  require_range("fixpipe: the ReLU mode", move.relu, 0, 1);
  if (move.to_nd || move.to_dn) {
    REQUIRE(!move.splits, "fixpipe splits channels only into NZ");
    REQUIRE(field(core->matrices.get(), 0, 16) == 1,
            "a move of several matrices has no host version");
    REQUIRE(!move.to_dn || core->channels.get() >> 48 == 1,
            "a move that skips rows has no host version");
  } else {
    require_multiple("fixpipe into NZ: nSize", move.n, move.splits ? 8 : 16);
  }
  REQUIRE(!move.splits || (move.type == F32 && !move.unit_flag),
          "fixpipe splits channels only of fp32, and with no unit flag");
  pass_unit_flags(PIPE_FIX, move.unit_flag, move.src.address, move.m, move.n, move.src_stride);
}

// A scale has ten bits of mantissa. Bits 37 to 45 of its word are an offset and bit 46 a sign.
uint64_t element(const Move& move, int64_t row, int64_t col) {
  Block& block = core->block;
  const int64_t address = move.src.address + 4 * nz_index(row, col, move.src_stride, 16);
  double value = decode(move.src.type, get_bits(block.l0c.read(address, 4), 0, 32));
  if (move.relu && value < 0) value = 0;
  // asc_copy_l0c2gm: the modes from int32 to fp16 have no infinity.
  const bool saturates =
      !core->control_bit(kFloatsOverflow) || move.quant == DEQF16 || move.quant == VDEQF16;
  if (move.quant < DEQF16) return encode(move.type, value, Rounding::R, saturates);

  const auto of_column = [&] {
    const int64_t first = 128 * field(core->scales_address.get(), 8, 8);
    return get_bits(block.fix_buffer.read(first + 8 * col, 8), 0, 64);
  };
  const uint64_t word = move.quant >= VDEQF16 ? of_column() : core->scale.get();
  const double scale = decode(F32, word & 0xffffe000);
  REQUIRE(move.quant >= VDEQF16 || scale == 0 || std::isnormal(float(scale)),
          "fixpipe's scale is infinite, NaN or subnormal");
  value = float(float(value) * scale);
  if (is_float(move.type)) return encode(move.type, value, Rounding::R, saturates);
  const int64_t offset = int64_t(word << 18) >> 55;
  value = std::clamp(std::nearbyint(value), -256.0, 255.0) + offset;
  return encode(field(word, 46, 1) ? S8 : U8, value, Rounding::R, true);
}

// Moves `m` by `n` elements from (`row`, `col`), and gives `put` each one with its offset in bytes.
template <class Put>
void drain(const Move& move, int64_t row, int64_t col, int64_t m, int64_t n, Put put) {
  const int64_t width = move.width(), lines = move.to_nd ? m : move.to_dn ? n : ceil_div(n, width);
  const int64_t length = move.to_nd ? n : move.to_dn ? m : m * width;
  REQUIRE(lines <= 1 || length <= move.dst_stride,
          "fixpipe writes lines of %ld elements %ld apart, so they overlap", length,
          move.dst_stride);
  for (int64_t i = 0; i < m; ++i) {
    for (int64_t j = 0; j < n; ++j) {
      // The last 16 columns of bytes have nothing to merge with.
      const int64_t pitch = std::min(width, n - j / width * width);
      const int64_t index = move.to_nd   ? i * move.dst_stride + j
                            : move.to_dn ? j * move.dst_stride + i
                                         : j / width * move.dst_stride + i * pitch + j % width;
      const uint64_t bits = element(move, row + i, col + j);
      put(index * size_of(move.type), reinterpret_cast<const uint8_t*>(&bits));
    }
  }
}

void drain_into(Buffer& buffer, uint64_t dst, const Move& move, int64_t row, int64_t col, int64_t m,
                int64_t n) {
  const int size = size_of(move.type);
  require_multiple("fixpipe: the destination", dst, 32);
  REQUIRE(!move.splits, "fixpipe splits channels only on the way to GM");
  drain(move, row, col, m, n, [&](int64_t offset, const uint8_t* bytes) {
    std::memcpy(buffer.write(dst + offset, size), bytes, size);
  });
}

}  // namespace

void copy_matrix_cc_to_gm(InGm dst, InL0C src, uint64_t shape, uint64_t options) {
  const auto option = [&](int first, int count) { return int(field(options, first, count)); };
  const Move move{src,
                  dst.type,
                  int64_t(field(shape, 4, 12)),
                  int64_t(field(shape, 16, 16)),
                  int64_t(shape >> 32),
                  option(0, 16),
                  option(32, 2),
                  uint64_t(option(29, 1) << 5 | option(34, 5)),
                  option(39, 3),
                  bool(option(42, 1)),
                  bool(option(43, 1)),
                  bool(option(62, 1))};
  start(move);
  if (!move.to_nd) require_multiple("fixpipe into NZ or DN: the address in GM", dst.address, 32);
  drain(move, 0, 0, move.m, move.n, [&](int64_t offset, const uint8_t* bytes) {
    store_global(dst.address + offset, bytes, size_of(dst.type));
  });
}

#define MOVE \
  src, dst.type, n, m, dst_stride, src_stride, unit_flag, quant, relu, splits, to_nd, to_dn

void copy_matrix_cc_to_cbuf(InL1 dst, InL0C src, int, int n, int m, uint32_t dst_stride,
                            int src_stride, int, CHIP_FIXPIPE) {
  const Move move{MOVE};
  REQUIRE(!clip_relu, "a clipped ReLU has no host version");
  start(move);
  drain_into(core->block.l1, dst.address, move, 0, 0, m, n);
}

void copy_matrix_cc_to_ub(InUb dst, InL0C src, int, int n, int m, uint32_t dst_stride,
                          int src_stride, int dual, bool subblock, CHIP_FIXPIPE) {
  const Move move{MOVE};
  REQUIRE(!clip_relu, "a clipped ReLU has no host version");
  REQUIRE(core->block.vector_count, "a move from L0C to the UB needs vector cores");
  start(move);
  if (to_nd)
    require_multiple("from L0C to the UB, the bytes of an ND row", n * size_of(dst.type), 32);
  if (to_dn)
    require_multiple("from L0C to the UB, the bytes of a DN column", m * size_of(dst.type), 32);
  const auto ub = [](int index) -> Buffer& { return core->block.cores[1 + index]->ub; };
  if (!dual) return drain_into(ub(subblock), dst.address, move, 0, 0, m, n);

  require_range("fixpipe: the dual mode", dual, 1, 2);
  REQUIRE(quant == NoQuant && !relu && !to_dn,
          "a move to both vector cores cannot convert, apply ReLU or write DN");
  for (int i : {0, 1}) {
    if (dual == 1) {
      require_multiple("a move that is split by rows: mSize", m, 2);
      drain_into(ub(i), dst.address, move, i * m / 2, 0, m / 2, n);
    } else {
      require_multiple("a move that is split by columns: nSize", n, 32);
      drain_into(ub(i), dst.address, move, 0, i * n / 2, m, n / 2);
    }
  }
}
