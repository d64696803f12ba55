// What the register instructions share.
#pragma once

#include <initializer_list>

#include "core.h"

namespace chip {

inline int count_of(Lanes x) { return kRegisterBytes / size_of(x.type); }
inline bool is_on(const Mask& mask, Lanes x, int lane) { return mask.bits[lane * size_of(x.type)]; }
inline uint64_t bits_at(Lanes x, int lane) {
  return get_bits(x.data->bytes, lane, 8 * size_of(x.type));
}
inline double real_at(Lanes x, int lane) { return decode(x.type, bits_at(x, lane)); }
inline int64_t integer_at(Lanes x, int lane) { return to_integer(x.type, bits_at(x, lane)); }

// A load always reads a whole register, often past its tile, where another pipe may be at work. So
// its order is checked only for its first block, and only once an instruction uses that.
inline void use(Lanes x, bool uses_first_lane = true) {
  if (!uses_first_lane || x.data->loaded_from < 0) return;
  issue(PIPE_V);
  core->ub.read(x.data->loaded_from, 1);
}

// Sets each lane to the bits that `lane` gives. It may read `dst`.
template <class Lane>
void fill(Lanes dst, Lane lane) {
  REQUIRE(!core->is_cube(), "the cube core has no vector registers");
  Register result;
  for (int i = 0; i < count_of(dst); ++i) set_bits(result.bytes, i, 8 * size_of(dst.type), lane(i));
  *dst.data = result;
}

template <class Lane>
void fill(Lanes dst, const Mask& mask, Mode mode, Lane lane) {
  fill(dst, [&](int i) -> uint64_t {
    return is_on(mask, dst, i) ? lane(i) : mode == MODE_MERGING ? bits_at(dst, i) : 0;
  });
}

// A register that has `value` in every lane.
struct Broadcast {
  Broadcast(Type type, const Scalar& value) : lanes(&data, type) {
    const uint64_t bits = encode(type, value);
    fill(lanes, [&](int) { return bits; });
  }
  Register data;
  Lanes lanes;
};

// The address of an access, which is `bytes` on from the pointer unless those are a post-update.
inline int64_t step(InUb pointer, int64_t bytes, PostUpdate post, int alignment) {
  issue(PIPE_V);
  require_multiple("the address of a register's load or store",
                   pointer.address + (post ? 0 : bytes), alignment);
  if (!post) return pointer.address + bytes;
  const uint64_t next = pointer.address + bytes;
  std::memcpy(pointer.variable, &next, sizeof(next));
  return pointer.address;
}

}  // namespace chip
