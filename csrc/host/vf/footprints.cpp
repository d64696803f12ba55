#include "host/vf/footprints.h"

namespace pypto::vf {
namespace {

// Calls `visit(block, bits)` with the part of a range that lies in each block.
template <class Visit>
PYPTO_INLINE void for_each_block(std::uint64_t begin, std::uint64_t bytes, Visit visit) {
  const std::uint64_t last = begin + bytes - 1;
  std::uint32_t bits = ~0u << begin % kBlock;
  for (std::uint64_t block = begin / kBlock; block < last / kBlock; ++block, bits = ~0u)
    visit(block, bits);
  visit(last / kBlock, bits & ~0u >> (kBlock - 1 - last % kBlock));
}

}  // namespace

void ByteSet::clear() {
  if (first_ <= last_) std::fill(words_ + first_, words_ + last_ + 1, 0);
  first_ = kMemoryBlocks;
  last_ = -1;
}

std::vector<ByteRun> ByteSet::runs() const {
  std::vector<ByteRun> result;
  for (int64_t block = first_; block <= last_; ++block) {
    for (std::uint64_t bits = words_[block]; bits; bits &= bits + (bits & -bits)) {
      const int start = __builtin_ctzll(bits), length = __builtin_ctzll(~(bits >> start));
      const int64_t begin = block * kBlock + start;
      if (result.empty() || result.back().end != begin) result.push_back({begin, begin});
      result.back().end += length;
    }
  }
  return result;
}

void Footprints::start(Core& core, const TileRef* tiles, int count) {
  core_ = &core;
  tiles_ = tiles;
  count_ = count;
  if (int(operands_.size()) < count) operands_.resize(count);
  for (Operand& operand : operands_) {
    operand.reads.clear();
    operand.writes.clear();
    operand.overrun = 0;
  }
  written_.clear();
  unordered_.clear();
}

void Footprints::read(Place place, int64_t bytes) {
  ByteSet& reads = operands_[place.tile].reads;
  for_each_block(place.address, bytes, [&](int64_t block, std::uint32_t bits) {
    reads.add(block, bits & ~written_[block]);
    // The device keeps in order the accesses that go through one register.
    if (bits & unordered_[block] && last_stores_[block].name != place.name)
      report(place, Hazard::UnorderedLoad, last_stores_[block].site);
  });
}

void Footprints::write(Place place, int64_t bytes) {
  ByteSet& writes = operands_[place.tile].writes;
  const Store store{core_->program->site, place.name};
  for_each_block(place.address, bytes, [&](int64_t block, std::uint32_t bits) {
    writes.add(block, bits);
    written_.add(block, bits);
    unordered_.add(block, bits);
    last_stores_[block] = store;
  });
}

void Footprints::overrun(Place place, int64_t bytes) {
  operands_[place.tile].overrun += bytes;
  report(place, Hazard::Overrun, -1);
}

void Footprints::stray(Place place, Hazard::Kind kind) { report(place, kind, -1); }

void Footprints::report(Place place, Hazard::Kind kind, int64_t other_site) {
  core_->launch.trace->add_hazard(
      {0, kind, core_->program->site, other_site, tiles_[place.tile]->id, place.address});
}

void Footprints::finish(Work work) {
  Trace& trace = *core_->launch.trace;
  const int64_t owner = core_->block.index * kCoresPerBlock + core_->place();
  char* const memory = core_->block.ub[core_->subblock].at(0);
  for (int i = 0; i < count_; ++i) {
    const Operand& operand = operands_[i];
    trace.in_runs(Use::Read, *tiles_[i], owner, operand.reads.runs(), memory, operand.overrun);
  }
  for (int i = 0; i < count_; ++i)
    trace.in_runs(Use::Write, *tiles_[i], owner, operands_[i].writes.runs(), memory, 0);
  const int64_t event = trace.events.size() - 1;
  trace.register_work.push_back({event, work.loads, work.stores, work.plain, work.slow,
                                 work.gathers, work.masks, work.barriers, work.loops});
}

}  // namespace pypto::vf
