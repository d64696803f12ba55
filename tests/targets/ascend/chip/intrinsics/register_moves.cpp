// The instructions that fill registers, rearrange their lanes or count them.
#include "lanes.h"

using namespace chip;

namespace {

// Writes two registers from the lanes of `a` followed by those of `b`.
template <class Source>
void shuffle(Lanes x, Lanes y, Lanes a, Lanes b, Source source) {
  use(a);
  Register both[2] = {*a.data, *b.data};
  const int count = count_of(x);
  const auto lane = [&](int i) {
    return bits_at({&both[source(i) / count], x.type}, source(i) % count);
  };
  fill(x, lane);
  fill(y, [&](int i) { return lane(count + i); });
}

// The page on Histograms
void count_bytes(Lanes dst, Lanes src, const Mask& mask, Bins bins, bool is_cumulative) {
  use(src, mask.bits[0]);
  fill(dst, [&](int i) {
    const int bin = 128 * bins + i;
    uint64_t count = bits_at(dst, i);
    for (int j = 0; j < kRegisterBytes; ++j) {
      count +=
          mask.bits[j] && (is_cumulative ? src.data->bytes[j] <= bin : src.data->bytes[j] == bin);
    }
    return count;
  });
}

}  // namespace

void vbr(Lanes dst, Scalar value) { *dst.data = Broadcast(dst.type, value).data; }

void vci(Lanes dst, Scalar start, Order order) {
  const uint64_t first = encode(dst.type, start);
  fill(dst, [&](int i) {
    const int offset = order == INC_ORDER ? i : count_of(dst) - 1 - i;
    return is_float(dst.type) ? encode(dst.type, decode(dst.type, first) + offset) : first + offset;
  });
}

void vdup(Lanes dst, Scalar value, const Mask& mask, Mode mode) {
  vmov(dst, Broadcast(dst.type, value).lanes, mask, mode);
}

void vdup(Lanes dst, Lanes src, const Mask& mask, Position position, Mode mode) {
  use(src);
  fill(dst, mask, mode,
       [&](int) { return bits_at(src, position == POS_LOWEST ? 0 : count_of(src) - 1); });
}

void vmov(Lanes dst, Lanes src) { *dst.data = *src.data; }

void vmov(Lanes dst, Lanes src, const Mask& mask, Mode mode) {
  use(src, mask.bits[0]);
  fill(dst, mask, mode, [&](int i) { return bits_at(src, i); });
}

void vsel(Lanes dst, Lanes a, Lanes b, const Mask& mask) {
  use(mask.bits[0] ? a : b);
  fill(dst, [&](int i) { return bits_at(is_on(mask, dst, i) ? a : b, i); });
}

void vselr(Lanes dst, Lanes src, Lanes index) {
  use(src), use(index);
  fill(dst, [&](int i) { return bits_at(src, bits_at(index, i) % count_of(src)); });
}

void vintlv(Lanes low, Lanes high, Lanes a, Lanes b) {
  shuffle(low, high, a, b, [&](int i) { return i % 2 * count_of(low) + i / 2; });
}

void vdintlv(Lanes even, Lanes odd, Lanes a, Lanes b) {
  shuffle(even, odd, a, b, [&](int i) { return i % count_of(even) * 2 + i / count_of(even); });
}

void vpack(Lanes dst, Lanes src, Half part, Mode) {
  use(src);
  fill(dst, [&](int i) { return i / count_of(src) == part ? bits_at(src, i % count_of(src)) : 0; });
}

void vunpack(Lanes dst, Lanes src, Half part) {
  use(src);
  fill(dst, [&](int i) { return integer_at(src, part * count_of(dst) + i); });
}

void vsqz(Lanes dst, Lanes src, const Mask& mask, Stored stored) {
  use(src, mask.bits[0]);
  std::vector<uint64_t> kept;
  for (int i = 0; i < count_of(src); ++i) {
    if (is_on(mask, src, i)) kept.push_back(bits_at(src, i));
  }
  if (stored) core->squeezed_last = kept.size() * size_of(src.type);
  kept.resize(count_of(dst));
  fill(dst, [&](int i) { return kept[i]; });
}

// Each lane counts the lanes before it that are on.
void vusqz(Lanes dst, const Mask& mask) {
  int count = 0;
  fill(dst, [&](int i) { return std::exchange(count, count + is_on(mask, dst, i)); });
}

void chistv2(Lanes dst, Lanes src, const Mask& mask, Bins bins) {
  count_bytes(dst, src, mask, bins, true);
}
void dhistv2(Lanes dst, Lanes src, const Mask& mask, Bins bins) {
  count_bytes(dst, src, mask, bins, false);
}
