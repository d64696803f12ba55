// The loads of L0A and L0B, and products.
#include "fractals.h"

using namespace chip;

namespace {

constexpr int kFractalBytes = 512;

// The page on LoadData2DParamsV2
void load_fractals(Buffer& to, uint64_t dst, InL1 src, CHIP_FRACTALS, bool transposes) {
  issue(PIPE_MTE1);
  const int bits = bits_of(src.type), width = 256 / bits;
  require_multiple("a load of L0: the source", src.address, 32);
  require_multiple("a load of L0: the destination", dst, kFractalBytes);
  require_range("a load of L0: mStep", m_step, 0, 255);
  require_range("a load of L0: kStep", k_step, 0, 255);
  if (transposes) {
    require_multiple("a transposing load of L0: mStep", m_step, std::max(1, 16 / bits));
    require_multiple("a transposing load of L0: kStep", k_step, std::max(1, bits / 16));
  }
  for (int k = 0; k < k_step; ++k) {
    for (int m = 0; m < m_step; ++m) {
      const int64_t fractal = (k_start + k) * src_stride + m_start + m;
      const uint8_t* from =
          core->block.l1.read(src.address + kFractalBytes * fractal, kFractalBytes);
      if (!transposes) {
        uint8_t* place = to.write(dst + kFractalBytes * (k * dst_stride + m), kFractalBytes);
        std::memcpy(place, from, kFractalBytes);
        continue;
      }
      for (int i = 0; i < 16 * width; ++i) {
        const int64_t index =
            nz_index(k * width + i % width, 16 * m + i / width, 16 * dst_stride, width);
        uint8_t* line = to.write(dst + index / width * 32, 32);
        set_bits(line, index % width, bits, get_bits(from, i, bits));
      }
    }
  }
}

// The page on LoadData2DMxParams. A fractal of scales is 16 pairs.
void load_scales(Buffer& to, uint64_t dst, InL1 src, CHIP_FRACTALS) {
  issue(PIPE_MTE1);
  require_multiple("a load of MX scales: the source", src.address, 32);
  require_multiple("a load of MX scales: the destination", dst, 32);
  require_range("a load of MX scales: a step", std::max(m_step, k_step), 0, 255);
  for (int m = 0; m < m_step; ++m) {
    const int64_t first = src.address + 32 * ((m_start + m) * src_stride + k_start);
    const uint8_t* from = core->block.l1.read(first, 32 * k_step);
    std::memcpy(to.write(dst + 32 * m * dst_stride, 32 * k_step), from, 32 * k_step);
  }
}

// The `lines` rows of A or columns of B, each of `k` values. Both buffers are NZ when seen so.
std::vector<double> operand(Buffer& buffer, Buffer* scales, uint64_t address, Type type, int lines,
                            int k, bool is_vector) {
  const int bits = bits_of(type), width = 256 / bits;
  const int64_t height = is_vector ? 1 : round_up(lines, 16);
  require_multiple("a product's operand: the address", address, scales && bits == 8 ? 1024 : 512);
  const uint8_t* data = buffer.read(address, 32 * height * ceil_div(k, width));
  const uint8_t* factors =
      scales ? scales->read(address / 16, round_up(lines, 16) * k / 32) : nullptr;
  std::vector<double> values(lines * k);
  for (int line = 0; line < lines; ++line) {
    for (int i = 0; i < k; ++i) {
      double& value = values[line * k + i];
      value = decode(type, get_bits(data, nz_index(line, i, height, width), bits));
      if (scales)
        value *= decode(E8M0, factors[line / 16 * k / 2 + nz_index(line % 16, i / 32, 16, 2)]);
    }
  }
  return values;
}

bool has_product(Type c, Type a, Type b, bool is_mx) {
  const auto both = [&](Type x, Type y) { return (a == x || a == y) && (b == x || b == y); };
  if (c == S32) return both(S8, S8) && !is_mx;
  if (is_mx) return c == F32 && (both(E4M3, E5M2) || both(E2M1, E1M2));
  return c == F32 &&
         (both(E4M3, E5M2) || (a == b && (a == F32 || a == F16 || a == BF16 || a == HIF8)));
}

// The pages on Mmad and MmadMx. They leave the order of a sum open, so it is rounded only once.
void product(InL0C c, InL0A a, InL0B b, int m, int k, int n, int unit_flag, bool no_gemv,
             bool adds_bias, bool clears, bool is_mx) {
  // The next product may overtake one of fewer than ten fractals.
  issue(PIPE_M, (m / 16) * (n / 16) >= 10);
  REQUIRE(has_product(c.type, a.type, b.type, is_mx), "there is no product of %s and %s in %s",
          name_of(a.type), name_of(b.type), name_of(c.type));
  require_range("a product's largest size", std::max({m, k, n}), 0, 4095);
  if (is_mx) require_multiple("an MX product's K", k, 64);
  if (!m || !k || !n) return;
  if (a.type == E4M3 && b.type == E4M3 && core->control_bit(kFp8IsHif8)) a.type = b.type = HIF8;

  Block& block = core->block;
  const int64_t address = field(c.address, 0, 32), bias_address = c.address >> 32;
  const int64_t height = round_up(m, 16), width = round_up(n, 16);
  require_multiple("a product's result: the address", address, 1024);
  pass_unit_flags(PIPE_M, unit_flag, address, m, n, height);
  const auto left = operand(block.l0a, is_mx ? &block.scales_a : nullptr, a.address, a.type, m, k,
                            m == 1 && !no_gemv);
  const auto right =
      operand(block.l0b, is_mx ? &block.scales_b : nullptr, b.address, b.type, n, k, false);
  const uint8_t* bias = nullptr;
  if (adds_bias && !clears) {
    require_multiple("a product's bias: the address", bias_address, 64);
    bias = block.bias.read(bias_address, 4 * n);
  }
  uint8_t* sums = block.l0c.write(address, 4 * height * width);
  for (int row = 0; row < height; ++row) {
    for (int col = 0; col < width; ++col) {
      const int64_t index = nz_index(row, col, height, 16);
      uint64_t result = ~0ul;  // whole fractals are written, and the rest of them is undefined
      if (row < m && col < n) {
        double sum =
            clears ? 0 : decode(c.type, bias ? get_bits(bias, col, 32) : get_bits(sums, index, 32));
        for (int i = 0; i < k; ++i) sum += left[row * k + i] * right[col * k + i];
        result = encode(c.type, sum, Rounding::R, true);
      }
      set_bits(sums, index, 32, result);
    }
  }
}

}  // namespace

#define FRACTALS m_start, k_start, m_step, k_step, src_stride, dst_stride

void load_cbuf_to_ca(InL0A dst, InL1 src, CHIP_FRACTALS, bool transposes) {
  load_fractals(core->block.l0a, dst.address, src, FRACTALS, transposes);
}

void load_cbuf_to_cb(InL0B dst, InL1 src, CHIP_FRACTALS, bool transposes) {
  load_fractals(core->block.l0b, dst.address, src, FRACTALS, transposes);
}

void load_cbuf_to_ca_s4(InL0A dst, InL1 src, CHIP_FRACTALS, bool transposes) {
  load_cbuf_to_ca(dst, src, FRACTALS, transposes);
}

void load_cbuf_to_cb_s4(InL0B dst, InL1 src, CHIP_FRACTALS, bool transposes) {
  load_cbuf_to_cb(dst, src, FRACTALS, transposes);
}

void load_cbuf_to_ca_mx(uint64_t dst, InL1 src, CHIP_FRACTALS) {
  load_scales(core->block.scales_a, dst, src, FRACTALS);
}

void load_cbuf_to_cb_mx(uint64_t dst, InL1 src, CHIP_FRACTALS) {
  load_scales(core->block.scales_b, dst, src, FRACTALS);
}

void mad(InL0C c, InL0A a, InL0B b, int m, int k, int n, int unit_flag, bool no_gemv,
         bool adds_bias, bool clears) {
  product(c, a, b, m, k, n, unit_flag, no_gemv, adds_bias, clears, false);
}

void mad_mx(InL0C c, InL0A a, InL0B b, int m, int k, int n, int unit_flag, bool no_gemv,
            bool adds_bias, bool clears) {
  product(c, a, b, m, k, n, unit_flag, no_gemv, adds_bias, clears, true);
}
