// The types and constants that bisheng builds in, and the forms in which intrinsics take them.
// An operand carries its dtype as a value, so each intrinsic is a plain function, compiled once.
#pragma once

#include <cstdint>
#include <cstring>
#include <type_traits>

#include "../../keywords.h"

namespace pto {
template <typename T>
struct RegTensor;
}

namespace chip {

constexpr int kRegisterBytes = 256;
constexpr uint8_t kPoison = 0xff;  // a NaN in every float format that has one, but for HiF8

// clang-format off
enum Type { S8, U8, S16, U16, S32, U32, S64, U64, S4, F32, F16, BF16, E4M3, E5M2, E8M0, HIF8, E2M1, E1M2 };
// clang-format on

template <Type kType>
struct Byte {
  uint8_t bits;
};

template <class T>
constexpr Type kTypeOf = Type(2 * __builtin_ctz(sizeof(T)) + !std::is_signed_v<T>);
template <Type kType>
constexpr Type kTypeOf<Byte<kType>> = kType;
template <>
inline constexpr Type kTypeOf<void> = U8;
template <>
inline constexpr Type kTypeOf<float> = F32;
template <>
inline constexpr Type kTypeOf<_Float16> = F16;
template <>
inline constexpr Type kTypeOf<__bf16> = BF16;

struct Register {
  Register() { std::memset(bytes, kPoison, sizeof(bytes)); }
  uint8_t bytes[kRegisterBytes];
  int64_t loaded_from = -1;  // its address in the UB, if a load wrote it last
};

template <class T>
struct Vector : Register {
  Vector() = default;
  explicit Vector(const Register& other) : Register(other) {}
};

// One bit for each byte of a register. A lane follows the bit of its first byte.
struct Mask {
  bool bits[kRegisterBytes] = {};
};

// The bytes that an unaligned access has left over.
struct Unaligned {
  int64_t primed_at = -1;
  int count = 0;
  uint8_t bytes[32];
};

struct Lanes {
  template <class T>
  Lanes(const Vector<T>& vector) : data(const_cast<Vector<T>*>(&vector)), type(kTypeOf<T>) {}
  template <class T>
  Lanes(const pto::RegTensor<T>& tensor) : Lanes(tensor.reg) {}
  Lanes(Register* data, Type type) : data(data), type(type) {}
  Register* data;
  Type type;
};

struct Scalar {
  template <class T, class = decltype(double(T()))>
  Scalar(T value) : real(double(value)), is_real(kTypeOf<T> >= F32 || std::is_same_v<T, double>) {
    if constexpr (std::is_integral_v<T> || std::is_enum_v<T>) bits = value;
  }
  template <Type kType>
  Scalar(Byte<kType> value) : bits(value.bits), is_raw(true) {}
  double real = 0;
  int64_t bits = 0;
  bool is_real = false, is_raw = false;
};

// `variable` is the caller's own pointer, which a post-update advances.
#define CHIP_POINTER(Name, space)                                                          \
  struct Name {                                                                            \
    template <class T>                                                                     \
    Name(space T* const& p)                                                                \
        : address(uint64_t(p)), type(kTypeOf<std::remove_cv_t<T>>), variable((void*)&p) {} \
    uint64_t address;                                                                      \
    Type type;                                                                             \
    void* variable;                                                                        \
  }
CHIP_POINTER(InGm, __gm__);
CHIP_POINTER(InUb, __ubuf__);
CHIP_POINTER(InL1, __cbuf__);
CHIP_POINTER(InL0A, __ca__);
CHIP_POINTER(InL0B, __cb__);
CHIP_POINTER(InL0C, __cc__);
CHIP_POINTER(InFixBuffer, __fbuf__);
#undef CHIP_POINTER

}  // namespace chip

using half = _Float16;
using bfloat16_t = __bf16;
using float8_e4m3_t = chip::Byte<chip::E4M3>;
using float8_e5m2_t = chip::Byte<chip::E5M2>;
using float8_e8m0_t = chip::Byte<chip::E8M0>;
using hifloat8_t = chip::Byte<chip::HIF8>;
using float4_e2m1x2_t = chip::Byte<chip::E2M1>;
using float4_e1m2x2_t = chip::Byte<chip::E1M2>;

using vector_bool = chip::Mask;
using vector_align = chip::Unaligned;
struct vector_address {};
using vector_s8 = chip::Vector<int8_t>;
using vector_u8 = chip::Vector<uint8_t>;
using vector_s16 = chip::Vector<int16_t>;
using vector_u16 = chip::Vector<uint16_t>;
using vector_s32 = chip::Vector<int32_t>;
using vector_u32 = chip::Vector<uint32_t>;
using vector_s64 = chip::Vector<int64_t>;
using vector_u64 = chip::Vector<uint64_t>;
using vector_s4x2 = chip::Vector<chip::Byte<chip::S4>>;
using vector_f32 = chip::Vector<float>;
using vector_f16 = chip::Vector<half>;
using vector_bf16 = chip::Vector<bfloat16_t>;
using vector_f8e4m3 = chip::Vector<float8_e4m3_t>;
using vector_f8e5m2 = chip::Vector<float8_e5m2_t>;
using vector_f8e8m0 = chip::Vector<float8_e8m0_t>;
using vector_hif8 = chip::Vector<hifloat8_t>;
using vector_f4e2m1x2 = chip::Vector<float4_e2m1x2_t>;
using vector_f4e1m2x2 = chip::Vector<float4_e1m2x2_t>;

constexpr int CCE_VL = chip::kRegisterBytes;
constexpr int ELE_CNT_B8 = 256, ELE_CNT_B16 = 128, ELE_CNT_B32 = 64;

// clang-format off
enum pipe_t { PIPE_S, PIPE_V, PIPE_M, PIPE_MTE1, PIPE_MTE2, PIPE_MTE3, PIPE_ALL, PIPE_FIX };
enum event_t : int { EVENT_ID0, EVENT_ID1, EVENT_ID2, EVENT_ID3, EVENT_ID4, EVENT_ID5, EVENT_ID6, EVENT_ID7 };
enum atomic_type_t { ATOMIC_NONE };
enum cache_line_t { SINGLE_CACHE_LINE, ENTIRE_DATA_CACHE };
enum dcci_dst_t { CACHELINE_ALL, CACHELINE_UB, CACHELINE_OUT, CACHELINE_ATOMIC };
enum mem_dsb_t { DSB_ALL, DSB_DDR, DSB_UB };

// The modes that take a scale for each column come last, from VDEQF16.
enum QuantMode_t {
  NoQuant, F322F16, F322BF16, DEQF16, REQ8, QS322BF16_PRE, QF322B8_PRE, QF322F16_PRE, QF322BF16_PRE,
  QF322F32_PRE, QF322FP8_PRE, QF322HIF8_PRE, VDEQF16, VREQ8, VQS322BF16_PRE, VQF322B8_PRE,
  VQF322F16_PRE, VQF322BF16_PRE, VQF322F32_PRE, VQF322FP8_PRE, VQF322HIF8_PRE,
};

enum Mode { MODE_ZEROING, MODE_MERGING, MODE_UNKNOWN };
enum PostUpdate { NO_POST_UPDATE, POST_UPDATE };
enum Pattern {
  PAT_ALL = 256, PAT_ALLF = 0, PAT_VL1 = 1, PAT_VL2 = 2, PAT_VL3 = 3, PAT_VL4 = 4, PAT_VL8 = 8,
  PAT_VL16 = 16, PAT_VL32 = 32, PAT_VL64 = 64, PAT_VL128 = 128, PAT_M3 = 257, PAT_M4, PAT_H, PAT_Q,
};
enum Saturation { RS_DISABLE, RS_ENABLE };
enum Part { PART_EVEN, PART_ODD, PART_P0 = 0, PART_P1, PART_P2, PART_P3 };
enum Half { LOWER, HIGHER };
enum Position { POS_LOWEST, POS_HIGHEST };
enum Order { INC_ORDER, DEC_ORDER };
enum Stored { MODE_NO_STORED, MODE_STORED };
enum Bins { Bin_N0, Bin_N1 };
enum Spr : uint8_t { SPR_AR = 74 };
enum MemoryBarrier {
  VST_VLD, VLD_VST, VST_VST, VST_LD, VST_ST, VLD_ST, ST_VLD, ST_VST, LD_VST, VV_ALL, VS_ALL, SV_ALL,
};

// PTO-ISA chooses among the following by their types, and casts its own DistVST to this one.
#define CHIP_LOADS(X) \
  X(NORM) X(BLK) X(BRC_B8) X(BRC_B16) X(BRC_B32) X(US_B8) X(US_B16) X(DS_B8) X(DS_B16) X(UNPK_B8) \
  X(UNPK_B16) X(UNPK_B32) X(UNPK4_B8) X(E2B_B16) X(E2B_B32) X(DINTLV_B8) X(DINTLV_B16) \
  X(DINTLV_B32) X(US) X(DS) X(PK)
#define CHIP_STORES(X) \
  X(NORM_B8) X(NORM_B16) X(NORM_B32) X(ONEPT_B8) X(ONEPT_B16) X(ONEPT_B32) X(PK_B16) X(PK_B32) \
  X(INTLV_B8) X(INTLV_B16) X(PK_B64) X(INTLV_B32) X(PK4_B32)
#define CHIP_ROUNDINGS(X) X(R) X(A) X(F) X(C) X(Z) X(O) X(H)
#define X(name) DIST_##name,
enum class Dist { CHIP_LOADS(X) };
enum class DistVST { CHIP_STORES(X) };
#undef X
#define X(name) constexpr std::integral_constant<Dist, Dist::DIST_##name> name;
CHIP_LOADS(X)
#undef X
#define X(name) constexpr std::integral_constant<DistVST, DistVST::DIST_##name> name;
CHIP_STORES(X)
#undef X
// To even, away from zero, floor, ceiling, towards zero, to odd, and HiF8's hybrid.
enum class Rounding { R, A, F, C, Z, O, H };
#define X(name) \
  namespace __cce_simd { using Round##name##Type = std::integral_constant<Rounding, Rounding::name>; } \
  constexpr __cce_simd::Round##name##Type ROUND_##name;
CHIP_ROUNDINGS(X)
#undef X
// clang-format on
