// Conversions between registers, from the pages on Cast and Truncate.
#include "lanes.h"

using namespace chip;

namespace {

// The page lists E8M0 too, which Ascend C makes with shifts.
std::vector<Type> targets_of(Type source) {
  // clang-format off
  switch (source) {
    case S4: return {S16, F16, BF16};
    case S8: return {S16, F16, S32};
    case U8: return {U16, F16, U32};
    case S16: return {S4, U8, F16, S32, U32, F32};
    case U16: return {U8, U32};
    case S32: return {U8, S16, U16, F32, S64};
    case U32: return {U8, S16, U16};
    case S64: return {S32, F32};
    case F32: return {HIF8, E5M2, E4M3, S16, F16, BF16, S32, S64};
    case F16: return {S4, S8, U8, HIF8, S16, BF16, S32, F32};
    case BF16: return {E2M1, E1M2, F16, S32, F32};
    case HIF8: return {F16, F32};
    case E4M3: case E5M2: return {F32};
    case E2M1: case E1M2: return {BF16};
    default: return {};
  }
  // clang-format on
}

// The control register overrides the instruction's own choice, unless its bit 60 is clear.
bool saturates(Type from, Type to, Saturation asked) {
  if (!is_float(from) && (is_float(to) || bits_of(to) > bits_of(from))) return true;
  if (!core->control_bit(kGlobalSaturation)) return asked;
  return !core->control_bit(is_float(to) ? kFloatsOverflow : kCastsWrap);
}

}  // namespace

// The narrower side takes one part of each slot, which is as wide as a lane of the wider side. With
// 4-bit elements a slot holds two. The mask follows the source's lanes.
void cast_lanes(Lanes dst, Lanes src, const Mask& mask, CastOptions options) {
  const Type from = src.type, to = dst.type;
  const auto targets = targets_of(from);
  REQUIRE(std::count(targets.begin(), targets.end(), to), "vcvt does not turn %s into %s",
          name_of(from), name_of(to));
  REQUIRE(options.rounding == Rounding::R || (to != E4M3 && to != E5M2),
          "vcvt to fp8 rounds only to even");
  REQUIRE(options.rounding == Rounding::A || to != HIF8,
          "vcvt to HiF8 rounds away from zero, and its hybrid mode has no host version");
  use(src, mask.bits[0]);
  const int from_bits = bits_of(from), to_bits = bits_of(to), wide = std::max(from_bits, to_bits);
  const int together = std::min(from_bits, to_bits) == 4 ? 2 : 1;
  const bool clamps = saturates(from, to, options.saturation);
  Register result = *dst.data;
  if (options.mode != MODE_MERGING) std::memset(result.bytes, 0, kRegisterBytes);
  for (int i = 0; i < 8 * kRegisterBytes / wide; ++i) {
    const auto place = [&](int bits) {
      const int parts = wide / bits;
      return (i / together * parts + options.part % parts) * together + i % together;
    };
    if (!mask.bits[(place(from_bits) - i % together) * from_bits / 8]) continue;
    const uint64_t bits = get_bits(src.data->bytes, place(from_bits), from_bits);
    set_bits(result.bytes, place(to_bits), to_bits,
             is_float(from) || is_float(to)
                 ? encode(to, decode(from, bits), options.rounding, clamps)
                 : from_integer(to, to_integer(from, bits), clamps));
  }
  result.loaded_from = -1;
  *dst.data = result;
}

// The page on MulsCast
void vmulscvt(Lanes dst, Lanes src, Scalar factor, const Mask& mask, Part part) {
  vector_f32 product;
  vmuls(product, src, factor, mask);
  vcvt(dst, product, mask, ROUND_A, part);
}

void vtrc(Lanes dst, Lanes src, Rounding rounding, const Mask& mask, Mode mode) {
  REQUIRE(src.type >= F32 && src.type <= BF16, "vtrc does not take %s", name_of(src.type));
  use(src, mask.bits[0]);
  fill(dst, mask, mode,
       [&](int i) { return encode(dst.type, round_to_integer(real_at(src, i), rounding)); });
}
