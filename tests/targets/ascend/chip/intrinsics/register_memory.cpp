// Moves between registers and the UB, from the pages on LoadAlign, StoreAlign, LoadUnAlign,
// StoreUnAlign, Gather, GatherB and Scatter.
#include <set>

#include "lanes.h"

using namespace chip;

namespace {

// A load reads elements of `size` bytes, `skip` apart. Each fills `copies` slots of `slot` bytes.
struct LoadForm {
  int size, skip, copies, slot, alignment;
};

LoadForm form_of(Dist dist) {
  const auto size_from = [&](Dist first) { return 1 << (int(dist) - int(first)); };
  int size = 0;
  switch (dist) {
    case NORM:
      return {256, 1, 1, 256, 32};
    case BLK:
      return {32, 1, 8, 32, 32};
    case BRC_B8:
    case BRC_B16:
    case BRC_B32:
      size = size_from(BRC_B8);
      return {size, 1, 256 / size, size, size};
    case US_B8:
    case US_B16:
      size = size_from(US_B8);
      return {size, 1, 2, size, 32};
    case DS_B8:
    case DS_B16:
      size = size_from(DS_B8);
      return {size, 2, 1, size, 32};
    case UNPK_B8:
    case UNPK_B16:
    case UNPK_B32:
      size = size_from(UNPK_B8);
      return {size, 1, 1, 2 * size, 32};
    case UNPK4_B8:
      return {1, 1, 1, 4, 32};
    case E2B_B16:
    case E2B_B32:
      size = 2 * size_from(E2B_B16);
      return {size, 1, 32 / size, size, 8 * size};
    default:
      fail("vlds into one register does not take distribution %d", int(dist));
  }
}

void load(Lanes dst, int64_t address, LoadForm form) {
  const int slots = kRegisterBytes / form.slot, stride = form.size * form.skip;
  const uint8_t* from = core->ub.peek(address, (slots / form.copies - 1) * stride + form.size);
  std::memset(dst.data->bytes, 0, kRegisterBytes);
  for (int i = 0; i < slots; ++i) {
    std::memcpy(dst.data->bytes + i * form.slot, from + i / form.copies * stride, form.size);
  }
  dst.data->loaded_from = address;
}

void store(int64_t address, const uint8_t* bytes, int count) {
  if (count) std::memcpy(core->ub.write(address, count), bytes, count);
}

// Writes whole blocks, and keeps back what would only start one.
void store_unaligned(Unaligned& rest, Lanes src, int64_t address, int count) {
  use(src);
  require_range("the bytes of an unaligned store", count, 0, kRegisterBytes);
  uint8_t bytes[kRegisterBytes + 32];
  std::memcpy(bytes, rest.bytes, rest.count);
  std::memcpy(bytes + rest.count, src.data->bytes, count);
  const int total = rest.count + count, kept = std::min<int>(total, (address + count) % 32);
  store(address - rest.count, bytes, total - kept);
  std::memcpy(rest.bytes, bytes + total - kept, kept);
  rest.count = kept;
}

void flush(Unaligned& rest, int64_t end) {
  store(end - rest.count, rest.bytes, rest.count);
  rest.count = 0;
}

bool has_lane_on(const Mask& mask, Lanes x, int block) {
  for (int i = 0; i < 32; i += size_of(x.type)) {
    if (mask.bits[32 * block + i]) return true;
  }
  return false;
}

// The element that a lane of `index` picks. Lanes are as wide as the wider of data and index.
void gather(Lanes dst, InUb base, Lanes index, const Mask& mask, Type lane_type) {
  const int size = size_of(base.type);
  const int64_t first = step(base, 0, {}, 32);
  use(index, mask.bits[0]);
  fill(Lanes(dst.data, lane_type), mask, MODE_ZEROING, [&](int i) {
    return get_bits(core->ub.peek(first + size * bits_at(index, i), size), 0, 8 * size);
  });
  dst.data->loaded_from = mask.bits[0] ? first : -1;
}

Type wider(Type a, Type b) { return size_of(a) > size_of(b) ? a : b; }

}  // namespace

void vlds(Lanes dst, InUb src, int32_t offset, Dist dist, PostUpdate post) {
  const LoadForm form = form_of(dist);
  load(dst, step(src, int64_t(offset) * size_of(src.type), post, form.alignment), form);
}

void vlds(Lanes even, Lanes odd, InUb src, int32_t offset, Dist dist, PostUpdate post) {
  require_range("vlds into two registers: the distribution", int(dist), int(DINTLV_B8()),
                int(DINTLV_B32()));
  const int size = 1 << (int(dist) - int(DINTLV_B8()));
  const int64_t address = step(src, int64_t(offset) * size_of(src.type), post, 32);
  load(even, address, {size, 2, 1, size, 32});
  load(odd, address + size, {size, 2, 1, size, 32});
}

void vsts(Lanes src, InUb dst, int32_t offset, DistVST dist, const Mask& mask, PostUpdate post) {
  // The bytes of a lane, and how many of them are stored, in the order of DistVST.
  static const int kLane[] = {1, 2, 4, 1, 2, 4, 2, 4, 0, 0, 8, 0, 4};
  static const int kKept[] = {1, 2, 4, 1, 2, 4, 1, 2, 0, 0, 4, 0, 1};
  const int lane = kLane[int(dist)], kept = kKept[int(dist)];
  REQUIRE(lane, "vsts of one register does not interleave");
  const bool is_one = dist >= ONEPT_B8 && dist <= ONEPT_B32;
  use(src, is_one || mask.bits[0]);
  const int64_t address = step(dst, int64_t(offset) * size_of(dst.type), post, is_one ? lane : 32);
  if (is_one) return store(address, src.data->bytes, lane);
  for (int i = 0; i < kRegisterBytes / lane; ++i) {
    if (mask.bits[i * lane]) store(address + i * kept, src.data->bytes + i * lane, kept);
  }
}

// This form ignores its mask.
void vsts(Lanes even, Lanes odd, InUb dst, int32_t offset, DistVST dist, const Mask&) {
  const int size = dist == INTLV_B8 ? 1 : dist == INTLV_B16 ? 2 : 4;
  REQUIRE(size < 4 || dist == INTLV_B32, "vsts of two registers must interleave them");
  use(even), use(odd);
  const int64_t address = step(dst, int64_t(offset) * size_of(dst.type), {}, 32);
  for (int i = 0; i < kRegisterBytes; i += size) {
    store(address + 2 * i, even.data->bytes + i, size);
    store(address + 2 * i + size, odd.data->bytes + i, size);
  }
}

void vsldb(Lanes dst, InUb src, uint32_t strides, const Mask& mask, PostUpdate post) {
  const int64_t address = step(src, 32 * field(strides, 0, 16), post, 32);
  *dst.data = Register();
  for (int block = 0; block < 8; ++block) {
    uint8_t* to = dst.data->bytes + 32 * block;
    std::memset(to, 0, 32);
    if (!has_lane_on(mask, dst, block)) continue;
    std::memcpy(to, core->ub.read(address + 32 * block * (strides >> 16), 32), 32);
  }
}

void vsstb(Lanes src, InUb dst, uint32_t strides, const Mask& mask, PostUpdate post) {
  use(src, mask.bits[0]);
  const int64_t address = step(dst, 32 * field(strides, 0, 16), post, 32);
  for (int i = 0; i < kRegisterBytes; i += size_of(src.type)) {
    const int64_t place = address + i / 32 * 32 * int64_t(strides >> 16) + i % 32;
    if (mask.bits[i]) store(place, src.data->bytes + i, size_of(src.type));
  }
}

void vldas(Unaligned& rest, InUb src) { rest.primed_at = src.address; }

void vldus(Lanes dst, Unaligned& rest, InUb src, int32_t count, PostUpdate post) {
  const int64_t bytes = post ? int64_t(count) * size_of(src.type) : 0;
  const int64_t address = step(src, bytes, post, 1);
  REQUIRE(rest.primed_at >= 0 && (address % 32 == 0 || rest.primed_at / 32 == address / 32),
          "vldus reads at %#lx, which no vldas or vldus has prepared", address);
  load(dst, address, form_of(NORM));
  rest.primed_at = address + (post ? bytes : kRegisterBytes);
}

void vstus(Unaligned& rest, uint32_t count, Lanes src, InUb dst, PostUpdate post) {
  REQUIRE(post, "vstus must update its pointer");
  const int64_t bytes = int64_t(count) * size_of(dst.type);
  store_unaligned(rest, src, step(dst, bytes, post, 1), bytes);
}

// Stores a bit for each lane, whose size is that of the pointer's elements.
void pstu(Unaligned& rest, const Mask& mask, InUb dst) {
  const int size = size_of(dst.type), bytes = 32 / size;
  vector_u8 packed;
  std::memset(packed.bytes, 0, bytes);
  for (int i = 0; i < 8 * bytes; ++i) packed.bytes[i / 8] |= mask.bits[i * size] << i % 8;
  store_unaligned(rest, packed, step(dst, bytes, POST_UPDATE, bytes), bytes);
}

void vstas(Unaligned& rest, InUb dst, int32_t offset, PostUpdate post) {
  flush(rest, step(dst, int64_t(offset) * size_of(dst.type), post, 1));
}

void vstur(Unaligned& rest, Lanes src, InUb dst, PostUpdate post) {
  store_unaligned(rest, src, step(dst, get_ar(), {}, 1), core->squeezed_last);
  if (post) core->squeezed_total.value = get_ar() + core->squeezed_last;
}

void vstar(Unaligned& rest, InUb dst) { flush(rest, step(dst, get_ar(), {}, 1)); }
void sprclr(Spr) { core->squeezed_total.value = 0; }
int64_t get_ar() { return core->squeezed_total.get(); }

void sprsts(Spr, InUb dst, int32_t bytes) {
  set_bits(core->ub.write(step(dst, bytes, {}, 4), 4), 0, 32, get_ar());
}

void vgather2(Lanes dst, InUb base, Lanes index, const Mask& mask) {
  gather(dst, base, index, mask, wider(base.type, index.type));
}

void vgather2_bc(Lanes dst, InUb base, Lanes index, const Mask& mask) {
  gather(dst, base, index, mask, U32);
}

void vgatherb(Lanes dst, InUb base, Lanes index, const Mask& mask) {
  use(index);
  const int64_t first = step(base, 0, {}, 32);
  Register result;
  std::memset(result.bytes, 0, kRegisterBytes);
  for (int block = 0; block < 8; ++block) {
    if (!has_lane_on(mask, dst, block)) continue;
    require_multiple("vgatherb: an offset", bits_at(index, block), 32);
    std::memcpy(result.bytes + 32 * block, core->ub.read(first + bits_at(index, block), 32), 32);
  }
  *dst.data = result;
}

void vscatter(Lanes src, InUb base, Lanes index, const Mask& mask) {
  use(src, mask.bits[0]), use(index, mask.bits[0]);
  const int size = size_of(base.type), lane = size_of(wider(base.type, index.type));
  const int64_t first = step(base, 0, {}, 32);
  std::set<uint64_t> seen;
  for (int i = 0; i < kRegisterBytes / lane; ++i) {
    if (!mask.bits[i * lane]) continue;
    REQUIRE(seen.insert(bits_at(index, i)).second, "vscatter has index %lu twice",
            bits_at(index, i));
    store(first + size * bits_at(index, i), src.data->bytes + i * lane, size);
  }
}
