// Sorting, from the pages on Sort32 and MrgSort. A record is 8 bytes: a score, and then an index.
#include "core.h"

using namespace chip;

namespace {

double score_of(Type type, uint64_t record) {
  return decode(type, field(record, 0, bits_of(type)));
}

}  // namespace

void vbitsort(InUb dst, InUb scores, InUb indices, int repeats) {
  issue(PIPE_V);
  const int bits = bits_of(scores.type);
  require_range("vbitsort: the count of repeats", repeats, 0, 255);
  for (InUb each : {dst, scores, indices})
    require_multiple("vbitsort: an address", each.address, 32);
  for (int repeat = 0; repeat < repeats; ++repeat) {
    const uint8_t* values = core->ub.read(scores.address + 4 * bits * repeat, 4 * bits);
    const uint8_t* labels = core->ub.read(indices.address + 128 * repeat, 128);
    std::multimap<double, uint64_t, std::greater<>> sorted;  // ties keep their order
    for (int i = 0; i < 32; ++i) {
      const uint64_t record = get_bits(labels, i, 32) << 32 | get_bits(values, i, bits);
      sorted.insert({score_of(scores.type, record), record});
    }
    uint8_t* to = core->ub.write(dst.address + 256 * repeat, 256);
    int place = 0;
    for (const auto& [score, record] : sorted) set_bits(to, place++, 64, record);
  }
}

void merge_lists(InUb dst, const uint64_t* lists, uint64_t lengths, uint64_t config) {
  issue(PIPE_V);
  const int repeats = field(config, 0, 8), chosen = field(config, 8, 4);
  const int count = __builtin_popcount(chosen);
  const bool stops_when_exhausted = field(config, 12, 1);
  REQUIRE(chosen == 3 || chosen == 7 || chosen == 15, "vmrgsort4 merges its first 2, 3 or 4 lists");
  require_multiple("vmrgsort4: the destination", dst.address, 32);
  const auto length = [&](int list) { return int64_t(field(lengths, 16 * list, 16)); };
  int64_t total = 0;
  for (int list = 0; list < count; ++list) total += length(list);
  for (int list = 0; list < count; ++list) {
    require_range("vmrgsort4: the length of a list", length(list), 0, 4095);
    require_multiple("vmrgsort4: the address of a list", lists[list], 8);
    const int64_t end = lists[list] + 8 * ((repeats - 1) * total + length(list));
    REQUIRE(end <= int64_t(dst.address) || dst.address + 8 * repeats * total <= lists[list],
            "vmrgsort4's destination overlaps a list");
  }
  for (int64_t start = 0; start < repeats * total; start += total) {
    int64_t taken[4] = {};
    const auto head = [&](int list) {
      return get_bits(core->ub.read(lists[list] + 8 * (start + taken[list]), 8), 0, 64);
    };
    for (int64_t i = 0; i < total; ++i) {
      int best = -1;
      for (int list = 0; list < count; ++list) {
        if (taken[list] == length(list)) continue;
        if (best < 0 || score_of(dst.type, head(list)) > score_of(dst.type, head(best)))
          best = list;
      }
      set_bits(core->ub.write(dst.address + 8 * (start + i), 8), 0, 64, head(best));
      if (++taken[best] == length(best) && stops_when_exhausted) break;
    }
    core->merged_counts = taken[0] | taken[1] << 16 | taken[2] << 32 | taken[3] << 48;
  }
}

int64_t get_vms4_sr() { return core->merged_counts; }
