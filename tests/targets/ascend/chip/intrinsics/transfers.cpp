// Moves between GM, the UB and L1, and from L1 into the bias table and fixpipe's buffer.
#include "core.h"

using namespace chip;

namespace {

constexpr int64_t k21Bits = (1 << 21) - 1, k40Bits = (int64_t(1) << 40) - 1;

// Calls `move` with the offsets in GM and on the chip of each turn of the two loops round a move.
// asc_set_gm2ub_loop_size and asc_set_gm2ub_loop1_stride
template <class Move>
void in_loops(const Loops& loops, Move move) {
  const int64_t inner = field(loops.sizes.get(), 0, 21), outer = field(loops.sizes.get(), 21, 21);
  const uint64_t first = inner > 1 ? loops.inner_strides.get() : 0;
  const uint64_t second = outer > 1 ? loops.outer_strides.get() : 0;
  for (uint64_t word : {first, second}) require_multiple("a DMA loop's stride", word >> 40, 32);
  for (int64_t i = 0; i < outer; ++i) {
    for (int64_t j = 0; j < inner; ++j) {
      move(i * field(second, 0, 40) + j * field(first, 0, 40),
           i * (second >> 40) + j * (first >> 40));
    }
  }
}

// asc_copy_gm2ub_align and asc_copy_ub2gm_align. The pages on DataCopyPad add that zero bursts or
// bytes move nothing, and that a stride of zero repeats a burst.
void require_bursts(uint64_t on_chip, InGm gm, int64_t bursts, int64_t length, int64_t chip_stride,
                    uint64_t gm_stride) {
  require_multiple("a move's address on the chip", on_chip, 32);
  require_multiple("a move's address in GM", gm.address, size_of(gm.type));
  require_range("a move's count of bursts", bursts, 0, 4095);
  require_range("a move's burst length", length, 0, k21Bits);
  require_multiple("a move's burst length", length, size_of(gm.type));
  if (bursts <= 1) return;
  require_range("a move's stride in GM", gm_stride, 0, k40Bits);
  require_range("a move's stride on the chip", chip_stride, 0, k21Bits);
  if (chip_stride != length) require_multiple("a move's stride on the chip", chip_stride, 32);
}

// Each burst is padded to 32 bytes, unless the bursts touch, when only the last one is.
void load_bursts(Buffer& buffer, const Loops& loops, const Setting* padding, uint64_t dst, InGm src,
                 int64_t bursts, int64_t length, int left, int right, uint64_t src_stride,
                 int64_t dst_stride) {
  issue(PIPE_MTE2, false);
  require_bursts(dst, src, bursts, length, dst_stride, src_stride);
  const int size = size_of(src.type);
  require_range("a load's padding", std::max(left, right) * size, 0, 32);
  const bool is_compact = dst_stride == length;
  const int64_t before = is_compact ? 0 : left * size, behind = is_compact ? 0 : right * size;
  REQUIRE(bursts <= 1 || dst_stride >= before + length + behind, "a load's bursts overlap");
  in_loops(loops, [&](int64_t in_gm, int64_t on_chip) {
    for (int64_t i = 0; i < bursts && length; ++i) {
      const uint8_t* from = global(src.address + in_gm + i * src_stride, length);
      const int64_t start = dst + on_chip + i * dst_stride, end = start + before + length + behind;
      const int64_t count = (is_compact && i + 1 < bursts ? end : round_up(end, 32)) - start;
      uint8_t* to = buffer.write(start, count);
      if (count > length) {
        const uint64_t fill = padding         ? padding->get()
                              : left || right ? ~0ul
                                              : get_bits(from, 0, 8 * size);
        for (int64_t j = 0; j < count / size; ++j) set_bits(to, j, 8 * size, fill);
      }
      std::memcpy(to + before, from, length);
    }
  });
}

// The pages on DataCopy with ND2NZ and DN2NZ. Each of `n` lines is cut into blocks, and its last
// block is filled up with zeros.
void load_nz(InL1 dst, InGm src, uint64_t pitch, bool by_columns, int n, int64_t d,
             uint64_t matrix_stride, bool small_c0) {
  issue(PIPE_MTE2, false);
  const uint64_t layout = core->nz_layout.get();
  const int64_t matrices = field(layout, 0, 16), line_step = field(layout, 16, 16);
  const int64_t block_step = field(layout, 32, 16), matrix_step = field(layout, 48, 16);
  const int size = size_of(src.type), width = 32 / size;
  REQUIRE(!small_c0, "a load into NZ with a small C0 has no host version");
  require_multiple("a load into NZ: the address in L1", dst.address, 32);
  require_range("a load into NZ: the count of matrices", matrices, 0, 4095);
  require_range("a load into NZ: the count of lines", n, 0, 16384);
  require_range("a load into NZ: the length of a line", d, 0, by_columns ? k21Bits : 65535);
  require_range("a load into NZ: the stride of lines", line_step, 1, 16384);
  require_range("a load into NZ: the stride of blocks", block_step, 1, 16384);
  if ((by_columns ? d : n) > 1) require_range("a load into NZ: the pitch", pitch, 1, k40Bits);
  REQUIRE(d <= width || line_step != 1 || n <= block_step, "a load into NZ overlaps itself");
  const uint64_t down = by_columns ? size : pitch, across = by_columns ? pitch : size;
  for (int64_t matrix = 0; matrix < matrices; ++matrix) {
    for (int64_t line = 0; line < n; ++line) {
      const uint64_t first = src.address + matrix * matrix_stride + line * down;
      for (int64_t start = 0; start < d; start += width) {
        const int64_t block = matrix * matrix_step + line * line_step + start / width * block_step;
        uint8_t* to = core->block.l1.write(dst.address + 32 * block, 32);
        std::memset(to, 0, 32);
        for (int64_t i = start; i < std::min(d, start + width); ++i, to += size) {
          std::memcpy(to, global(first + i * across, size), size);
        }
      }
    }
  }
}

// asc_copy_ub2ub and asc_copy_ub2l1
void copy_blocks(Buffer& to, uint64_t dst, uint64_t src, int bursts, int64_t blocks, int src_gap,
                 int dst_gap) {
  require_multiple("a copy out of the UB: the source", src, 32);
  require_multiple("a copy out of the UB: the destination", dst, 32);
  require_range("a copy out of the UB: the count of bursts", bursts, 1, 4095);
  require_range("a copy out of the UB: the burst length", blocks, 1, 65535);
  for (int i = 0; i < bursts; ++i) {
    const uint8_t* from = core->ub.read(src + 32 * i * (blocks + src_gap), 32 * blocks);
    std::memmove(to.write(dst + 32 * i * (blocks + dst_gap), 32 * blocks), from, 32 * blocks);
  }
}

}  // namespace

void copy_gm_to_ubuf_align_v2(InUb dst, InGm src, int, uint32_t bursts, uint32_t length, int left,
                              int right, bool pads_with_value, int, uint64_t src_stride,
                              uint32_t dst_stride) {
  load_bursts(core->ub, core->to_ub, pads_with_value ? &core->ub_padding : nullptr, dst.address,
              src, bursts, length, left, right, src_stride, dst_stride);
}

void copy_gm_to_cbuf_align_v2(InL1 dst, InGm src, int, uint32_t bursts, uint32_t length, int left,
                              int right, bool pads_with_value, int, uint64_t src_stride,
                              uint32_t dst_stride) {
  REQUIRE(core->is_cube(), "only the cube core loads into L1");
  load_bursts(core->block.l1, core->to_l1, pads_with_value ? &core->l1_padding : nullptr,
              dst.address, src, bursts, length, left, right, src_stride, dst_stride);
}

void copy_ubuf_to_gm_align_v2(InGm dst, InUb src, int, uint32_t bursts, uint32_t length, int,
                              uint64_t dst_stride, uint32_t src_stride) {
  issue(PIPE_MTE3);
  require_bursts(src.address, dst, bursts, length, src_stride, dst_stride);
  in_loops(core->from_ub, [&](int64_t in_gm, int64_t on_chip) {
    for (int64_t i = 0; i < bursts && length; ++i) {
      const uint8_t* from = core->ub.read(src.address + on_chip + i * src_stride, length);
      store_global(dst.address + in_gm + i * dst_stride, from, length);
    }
  });
}

void copy_gm_to_cbuf_multi_nd2nz(InL1 dst, InGm src, int, uint64_t pitch, int, int n, uint32_t d,
                                 uint64_t matrix_stride, bool small_c0) {
  load_nz(dst, src, pitch, false, n, d, matrix_stride, small_c0);
}

void copy_gm_to_cbuf_multi_dn2nz(InL1 dst, InGm src, int, uint64_t pitch, int, int n, uint32_t d,
                                 uint64_t matrix_stride, bool small_c0) {
  load_nz(dst, src, pitch, true, n, d, matrix_stride, small_c0);
}

void copy_ubuf_to_ubuf(InUb dst, InUb src, uint16_t bursts, uint16_t blocks, uint16_t src_gap,
                       uint16_t dst_gap) {
  issue(PIPE_V);
  copy_blocks(core->ub, dst.address, src.address, bursts, blocks, src_gap, dst_gap);
}

void copy_ubuf_to_cbuf(InL1 dst, InUb src, int, uint16_t bursts, uint16_t blocks, uint16_t src_gap,
                       uint16_t dst_gap) {
  issue(PIPE_MTE3, false);
  copy_blocks(core->block.l1, dst.address, src.address, bursts, blocks, src_gap, dst_gap);
}

// The page on DataCopy from L1 to the bias table, which widens 16-bit floats.
void copy_cbuf_to_bt(uint64_t dst, InL1 src, bool converts, int bursts, int blocks, int, int) {
  issue(PIPE_MTE1);
  REQUIRE(bursts == 1, "a move of a bias in several bursts has no host version");
  REQUIRE(converts == (src.type == F16), "a move of a bias converts fp16, and nothing else");
  require_multiple("a move of a bias: the source", src.address, 32);
  require_multiple("a move of a bias: the destination", dst, 64);
  require_multiple("a move of a bias: the count of 32-byte blocks", blocks, 2);
  const int bits = bits_of(src.type), count = 256 * blocks / bits;
  const uint8_t* from = core->block.l1.read(src.address, 32 * blocks);
  uint8_t* to = core->block.bias.write(dst, 4 * count);
  for (int i = 0; i < count; ++i) {
    const uint64_t value = get_bits(from, i, bits);
    set_bits(to, i, 32, bits == 32 ? value : encode(F32, decode(src.type, value)));
  }
}

// The page on DataCopy from L1 to fixpipe's buffer
void copy_cbuf_to_fbuf(InFixBuffer dst, InL1 src, int bursts, int units, int, int) {
  issue(PIPE_FIX);
  REQUIRE(bursts == 1, "a move of scales in several bursts has no host version");
  require_multiple("a move of scales: the source", src.address, 32);
  require_multiple("a move of scales: the destination", dst.address, 128);
  const uint8_t* from = core->block.l1.read(src.address, 64 * units);
  std::memcpy(core->block.fix_buffer.write(dst.address, 64 * units), from, 64 * units);
}

// The page on Fill
void create_cbuf_matrix(InL1 dst, int64_t config, Scalar value) {
  issue(PIPE_MTE2, false);
  const int64_t repeats = field(config, 0, 16), blocks = field(config, 16, 16);
  const int64_t gap = field(config, 32, 16), bits = bits_of(dst.type);
  require_multiple("a fill of L1: the address", dst.address, 32);
  require_range("a fill of L1: a count or the gap", std::max({repeats, blocks, gap}), 0, 32767);
  for (int64_t i = 0; i < repeats; ++i) {
    uint8_t* to = core->block.l1.write(dst.address + 32 * i * (blocks + gap), 32 * blocks);
    for (int64_t j = 0; j < 256 * blocks / bits; ++j)
      set_bits(to, j, bits, encode(dst.type, value));
  }
}

void create_cbuf_matrix_bf16(InL1 dst, int64_t config, Scalar value) {
  create_cbuf_matrix(dst, config, value);
}
