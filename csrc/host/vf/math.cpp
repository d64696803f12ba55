// Register ops that compute each lane from the same lane of their operands.
#include "host/base/subnormals.h"
#include "host/elementwise/functions.h"
#include "host/vf/lanes.h"

namespace pypto::vf {
namespace {

using F = Function;

template <class T>
using Flags = Vector<Bits<T>, sizeof(typename Lanes<T>::Stored)>;

template <class T>
PYPTO_INLINE auto selected(const Mask& mask, int at) {
  return (load_bytes<Flags<T>>(mask.bytes + at) & 1) != 0;
}

// Rounds once, even where the CPU has no instruction for it.
PYPTO_INLINE Floats fused(Floats a, Floats b, Floats c) {
#if defined(__AVX2__)
  return multiply_add(a, b, c);
#else
  for (int i = 0; i < kLanes; ++i) a[i] = __builtin_fmaf(a[i], b[i], c[i]);
  return a;
#endif
}

template <F function, class V>
PYPTO_INLINE V apply(V a, [[maybe_unused]] V b, [[maybe_unused]] V old) {
  constexpr bool kIsFloat = std::is_same_v<V, Floats>;
  if constexpr (function == F::add) return a + b;
  if constexpr (function == F::sub) return a - b;
  if constexpr (function == F::mul) return a * b;
  if constexpr (function == F::abs) return pypto::lanewise<op::abs>(a);
  if constexpr (function == F::neg) return -a;
  if constexpr (function == F::relu) return pypto::lanewise<op::relu>(a);
  if constexpr (kIsFloat) {
    // Of two equal values only zeros can differ, and their signs then decide.
    if constexpr (function == F::max)
      return a == b ? V(Words(a) & Words(b)) : pypto::lanewise<op::maximum>(a, b);
    if constexpr (function == F::min)
      return a == b ? V(Words(a) | Words(b)) : pypto::lanewise<op::minimum>(a, b);
    if constexpr (function == F::div) return a / b;
    if constexpr (function == F::abs_sub) return pypto::lanewise<op::abs>(a - b);
    if constexpr (function == F::prelu) return a < 0 ? a * b : a;
    if constexpr (function == F::mul_add_dst) return fused(a, b, old);
    if constexpr (function == F::mul_dst_add) return fused(old, a, b);
    if constexpr (function == F::exp_sub) return exponential(a - b);
    if constexpr (function == F::exp) return exponential(a);
    if constexpr (function == F::sqrt) return square_root(a);
    if constexpr (function == F::ln) return pypto::lanewise<op::log>(a);
  } else {
    if constexpr (function == F::max) return a < b ? b : a;
    if constexpr (function == F::min) return b < a ? b : a;
    if constexpr (function == F::mul_add_dst) return a * b + old;
    if constexpr (function == F::and_) return a & b;
    if constexpr (function == F::or_) return a | b;
    if constexpr (function == F::xor_) return a ^ b;
    if constexpr (function == F::not_) return ~a;
    if constexpr (function == F::move) return a;
  }
}

using Lanewise = void (*)(Register&, const Register&, const Register&, const Mask&, bool);

template <F function, class T>
void by_vectors(Register& out, const Register& a, const Register& b, const Mask& mask,
                bool merges) {
  using Stored = typename Lanes<T>::Stored;
  for (int at = 0; at < kBytes; at += sizeof(Stored)) {
    const Stored result = Lanes<T>::pack(apply<function>(
        load_lanes<T>(a.bytes + at), load_lanes<T>(b.bytes + at), load_lanes<T>(out.bytes + at)));
    const Stored others = merges ? load_bytes<Stored>(out.bytes + at) : Stored{};
    store_bytes<Stored>(out.bytes + at, selected<T>(mask, at) ? result : others);
  }
}

// Computes lane by lane the functions that have no SIMD instruction.
template <F function, class T>
void by_lanes(Register& out, const Register& a, const Register& b, const Mask& mask, bool) {
  for (int i = 0; i < kLaneCount<T>; ++i) {
    const T x = lanes<T>(a)[i], y = lanes<T>(b)[i];
    const bool is_far = Bits<T>(y) >= 8 * sizeof(T);
    T result;
    if constexpr (function == F::div) {
      result = y ? quotient<T>(x, y) : T(-1);
    } else if constexpr (function == F::shift_left) {
      result = is_far ? 0 : T(Bits<T>(x) << y);
    } else {
      result = is_far ? T(x >> (8 * sizeof(T) - 1) >> 1) : T(x >> y);
    }
    lanes<T>(out)[i] = is_on<T>(mask, i) ? result : 0;
  }
}

template <F function>
Lanewise on_floats(DataType dtype) {
  return with_float_type(dtype, [](auto type) { return &by_vectors<function, decltype(type)>; });
}

template <F function>
Lanewise on_bits(DataType dtype) {
  Lanewise chosen = nullptr;
  with_width(size_of(dtype), [&](auto type) { chosen = by_vectors<function, decltype(type)>; });
  return chosen;
}

template <F function>
Lanewise on_numbers(DataType dtype) {
  constexpr bool kIsSerial = function == F::div || function >= F::shift_left;
  constexpr bool kIgnoresSign = function <= F::mul || function == F::mul_add_dst;
  return with_type(dtype, [](auto type) -> Lanewise {
    using T = decltype(type);
    if constexpr (!std::is_integral_v<T>) {
      if constexpr (function < F::shift_left) return by_vectors<function, T>;
      return nullptr;
    } else if constexpr (kIsSerial) {
      return by_lanes<function, T>;
    } else {
      return by_vectors<function, std::conditional_t<kIgnoresSign, Bits<T>, T>>;
    }
  });
}

// The entries are in the order of Function.
constexpr Lanewise (*kChoosers[])(DataType) = {
    on_numbers<F::add>,        on_numbers<F::sub>,         on_numbers<F::mul>,
    on_numbers<F::div>,        on_numbers<F::max>,         on_numbers<F::min>,
    on_floats<F::abs_sub>,     on_floats<F::prelu>,        on_numbers<F::mul_add_dst>,
    on_floats<F::mul_dst_add>, on_floats<F::exp_sub>,      on_numbers<F::abs>,
    on_numbers<F::neg>,        on_numbers<F::relu>,        on_floats<F::exp>,
    on_floats<F::sqrt>,        on_floats<F::ln>,           on_bits<F::and_>,
    on_bits<F::or_>,           on_bits<F::xor_>,           on_bits<F::not_>,
    on_numbers<F::shift_left>, on_numbers<F::shift_right>, on_bits<F::move>};

struct Table {
  static constexpr int kFunctions = int(F::move) + 1, kTypes = int(DataType::FP4E1M2) + 1;
  Table() {
    for (int function = 0; function < kFunctions; ++function) {
      for (int dtype = 0; dtype < kTypes; ++dtype)
        entries[function][dtype] = kChoosers[function](DataType(dtype));
    }
  }
  Lanewise entries[kFunctions][kTypes];
};
const Table kTable;

void add_with_carry(Mask& carries, Register& out, const Register& a, const Register& b,
                    std::uint32_t flip, const Mask& carry, const Mask& mask) {
  using T = std::uint32_t;
  for (int i = 0; i < kLaneCount<T>; ++i) {
    const std::uint64_t whole =
        std::uint64_t(lanes<T>(a)[i]) + (lanes<T>(b)[i] ^ flip) + is_on<T>(carry, i);
    const std::uint64_t sum = is_on<T>(mask, i) ? whole : 0;
    lanes<T>(out)[i] = T(sum);
    lanes<T>(carries)[i] = sum >> 32 ? kOn<T> : 0;
  }
}

}  // namespace

void broadcast(Register& out, const void* element, int64_t width) {
  with_width(width, [&](auto bits) {
    std::memcpy(&bits, element, sizeof(bits));
    const auto all = Vector<decltype(bits)>{} + bits;
    for (int at = 0; at < kBytes; at += kVectorBytes) store_bytes(out.bytes + at, all);
  });
}

Register splat(DataType dtype, Scalar value) {
  Register result;
  if (dtype == DataType::FP32) {
    const float element = value.as<float>();
    broadcast(result, &element, sizeof(element));
  } else {
    char element[8];
    write_element(element, dtype, value);
    broadcast(result, element, size_of(dtype));
  }
  return result;
}

void lanewise(DataType dtype, Register& out, const Register& a, const Register& b, const Mask& mask,
              Function function, bool merges) {
  kTable.entries[int(function)][int(dtype)](out, a, b, mask, merges);
}

Register flushed(DataType dtype, const Register& value) {
  Register result = value;
  flush_subnormals({lanes<char>(result), dtype, 1, kBytes / size_of(dtype)});
  return result;
}

void compare(DataType dtype, Mask& out, const Register& a, const Register& b, const Mask& mask,
             op::Compare function) {
  with_type(dtype, [&](auto type) {
    using T = decltype(type);
    const bool swaps = function == op::gt || function == op::ge;
    for (int at = 0; at < kBytes; at += sizeof(Flags<T>)) {
      const auto x = load_lanes<T>((swaps ? b : a).bytes + at);
      const auto y = load_lanes<T>((swaps ? a : b).bytes + at);
      const auto holds = function == op::eq                         ? x == y
                         : function == op::ne                       ? x != y
                         : function == op::lt || function == op::gt ? x < y
                                                                    : x <= y;
      const Flags<T> flags = __builtin_convertvector(holds, Flags<T>) & kOn<T>;
      store_bytes<Flags<T>>(out.bytes + at, selected<T>(mask, at) ? flags : Flags<T>{});
    }
  });
}

void select(DataType dtype, Register& out, const Register& a, const Register& b, const Mask& mask) {
  with_width(size_of(dtype), [&](auto bits) {
    using T = decltype(bits);
    for (int at = 0; at < kBytes; at += kVectorBytes) {
      const auto x = load_lanes<T>(a.bytes + at), y = load_lanes<T>(b.bytes + at);
      store_lanes<T>(out.bytes + at, selected<T>(mask, at) ? x : y);
    }
  });
}

void mull(DataType dtype, Register& low, Register& high, const Register& a, const Register& b,
          const Mask& mask) {
  using T = std::uint32_t;
  const auto wide = [&](T x) { return dtype == DataType::INT32 ? int64_t(std::int32_t(x)) : x; };
  for (int i = 0; i < kLaneCount<T>; ++i) {
    const int64_t product = is_on<T>(mask, i) ? wide(lanes<T>(a)[i]) * wide(lanes<T>(b)[i]) : 0;
    lanes<T>(low)[i] = T(product);
    lanes<T>(high)[i] = T(product >> 32);
  }
}

void addc(DataType, Mask& carries, Register& out, const Register& a, const Register& b,
          const Mask& carry, const Mask& mask) {
  add_with_carry(carries, out, a, b, 0, carry, mask);
}

void subc(DataType, Mask& carries, Register& out, const Register& a, const Register& b,
          const Mask& carry, const Mask& mask) {
  add_with_carry(carries, out, a, b, ~0u, carry, mask);
}

}  // namespace pypto::vf
