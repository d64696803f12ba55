// The instructions on masks, from the pages on MaskReg.
#include "lanes.h"

using namespace chip;

namespace {

template <class Bit>
Mask mask_of(Bit bit) {
  Mask result;
  for (int i = 0; i < kRegisterBytes; ++i) result.bits[i] = bit(i);
  return result;
}

Mask patterned(int size, Pattern pattern) {
  const int lanes = kRegisterBytes / size;
  const int count = pattern == PAT_H ? lanes / 2 : pattern == PAT_Q ? lanes / 4 : pattern;
  const int every = size * (pattern == PAT_M3 ? 3 : pattern == PAT_M4 ? 4 : 1);
  return mask_of([&](int i) { return i % every == 0 && i / size < count; });
}

Mask first_lanes(int size, uint32_t& count) {
  const uint32_t taken = std::min<uint32_t>(count, kRegisterBytes / size);
  count -= taken;
  return patterned(size, Pattern(taken));
}

Mask from_vector_mask(int size) {
  return mask_of(
      [&](int i) { return field(core->mask_halves[i / size / 64].get(), i / size % 64, 1); });
}

void interleave(int size, Mask& low, Mask& high, const Mask& a, const Mask& b) {
  const auto bit = [&](int i) {
    return (i / size % 2 ? b : a).bits[i / size / 2 * size + i % size];
  };
  low = mask_of(bit);
  high = mask_of([&](int i) { return bit(i + kRegisterBytes); });
}

void deinterleave(int size, Mask& even, Mask& odd, const Mask& a, const Mask& b) {
  const auto bit = [&](int i) { return (i < kRegisterBytes ? a : b).bits[i % kRegisterBytes]; };
  even = mask_of([&](int i) { return bit(2 * i - i % size); });
  odd = mask_of([&](int i) { return bit(2 * i - i % size + size); });
}

}  // namespace

#define FOR_WIDTH(bits)                                                                       \
  Mask pset_b##bits(Pattern pattern) { return patterned(bits / 8, pattern); }                 \
  Mask pge_b##bits(Pattern pattern) { return patterned(bits / 8, pattern); }                  \
  Mask plt_b##bits(uint32_t& count, PostUpdate) { return first_lanes(bits / 8, count); }      \
  void pintlv_b##bits(Mask& x, Mask& y, Mask a, Mask b) { interleave(bits / 8, x, y, a, b); } \
  void pdintlv_b##bits(Mask& x, Mask& y, Mask a, Mask b) { deinterleave(bits / 8, x, y, a, b); }
FOR_WIDTH(8)
FOR_WIDTH(16)
FOR_WIDTH(32)

Mask movp_b16() { return from_vector_mask(2); }
Mask movp_b32() { return from_vector_mask(4); }

void pand(Mask& dst, Mask a, Mask b, Mask on) {
  dst = mask_of([&](int i) { return on.bits[i] && a.bits[i] && b.bits[i]; });
}

void por(Mask& dst, Mask a, Mask b, Mask on) {
  dst = mask_of([&](int i) { return on.bits[i] && (a.bits[i] || b.bits[i]); });
}

void pxor(Mask& dst, Mask a, Mask b, Mask on) {
  dst = mask_of([&](int i) { return on.bits[i] && a.bits[i] != b.bits[i]; });
}

void psel(Mask& dst, Mask a, Mask b, Mask on) {
  dst = mask_of([&](int i) { return (on.bits[i] ? a : b).bits[i]; });
}

void pnot(Mask& dst, Mask a, Mask on) { pxor(dst, a, on, on); }
void pmov(Mask& dst, Mask a) { dst = a; }
void pmov(Mask& dst, Mask a, Mask on) { pand(dst, a, a, on); }

void ppack(Mask& dst, Mask a, Half part) {
  dst = mask_of([&](int i) { return i / 128 == part && a.bits[i % 128 * 2]; });
}

void punpack(Mask& dst, Mask a, Half part) {
  dst = mask_of([&](int i) { return i % 2 == 0 && a.bits[128 * part + i / 2]; });
}

// The page on MaskGenWithRegTensor: one part of the register holds a bit for each lane.
void movvp(Mask& dst, Lanes src, int16_t part) {
  const int size = size_of(src.type);
  require_range("movvp: the part", part, 0, 8 * size - 1);
  use(src);
  dst = mask_of([&](int i) {
    const int bit = part * count_of(src) + i / size;
    return src.data->bytes[bit / 8] >> bit % 8 & 1;
  });
}

// The pages on LoadAlign and StoreAlign for masks
void plds(Mask& dst, InUb src, int32_t bytes, Dist dist, PostUpdate post) {
  const int count = dist == US ? 16 : dist == DS ? 64 : 32;
  const int64_t address = step(src, bytes, post, std::min(count, 32));
  core->ub.read(address, 1);
  const uint8_t* from = core->ub.peek(address, count);
  dst = mask_of([&](int i) {
    const int bit = i * count / 32;
    return from[bit / 8] >> bit % 8 & 1;
  });
}

void psts(const Mask& src, InUb dst, int32_t bytes, Dist dist, PostUpdate post) {
  const int count = dist == PK ? 16 : 32;
  uint8_t* to = core->ub.write(step(dst, bytes, post, count), count);
  std::memset(to, 0, count);
  for (int i = 0; i < 8 * count; ++i) to[i / 8] |= src.bits[i * 32 / count] << i % 8;
}
