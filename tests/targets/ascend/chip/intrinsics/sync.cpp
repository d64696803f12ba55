// Barriers, flags and mutexes. A wait for another core stops the whole core here, and not just one
// pipe as on the chip, so a kernel must set a flag before it waits for the answer.
#include "core.h"

using namespace chip;

namespace {

// The page on CrossCoreSetFlag: a flag's counter has four bits.
constexpr int kMostSignals = 15;

void require_one_pipe(const char* name, pipe_t pipe) {
  REQUIRE(pipe != PIPE_ALL, "%s takes one pipe, and not PIPE_ALL", name);
}

// Whether `other` takes part in the running core's barrier. Mode 0 spans the launch, and mode 1 the
// vector cores of a block.
bool is_member(const Core& other, int mode) {
  return other.is_cube() == core->is_cube() && (mode == 0 || &other.block == &core->block);
}

}  // namespace

void chip::require_clean_exit() {
  for (const auto& [flag, clock] : core->flags) {
    fail("flag %d from pipe %s to %s is set and never waited for", flag[2],
         name_of(pipe_t(flag[0])), name_of(pipe_t(flag[1])));
  }
  for (int id = 0; id < 32; ++id)
    REQUIRE(core->mutexes[id].holder < 0, "mutex %d is never released", id);
  if (!core->is_cube()) return;
  for (bool is_set : core->block.unit_flags) REQUIRE(!is_set, "a unit flag of L0C is left set");
}

// asc_sync_pipe
void pipe_barrier(pipe_t pipe) {
  REQUIRE(pipe != PIPE_S, "pipe_barrier does not take PIPE_S");
  if (pipe != PIPE_ALL) return acquire(pipe, after(pipe));
  for (int each = 0; each < kPipes; ++each) acquire(PIPE_S, after(pipe_t(each)));
}

// The page on SetFlag and WaitFlag
void set_flag(pipe_t from, pipe_t to, int event) {
  require_range("set_flag: the event", event, 0, 7);
  REQUIRE(core->flags.insert({{from, to, event}, after(from)}).second,
          "flag %d from pipe %s to %s is set twice in a row", event, name_of(from), name_of(to));
}

void wait_flag(pipe_t from, pipe_t to, int event) {
  const auto flag = core->flags.extract({from, to, event});
  REQUIRE(flag, "flag %d from pipe %s to %s is waited for and not set", event, name_of(from),
          name_of(to));
  acquire(to, flag.mapped());
}

// asc_lock. A pipe that held the mutex last does not wait for itself.
void get_buf(pipe_t pipe, int id, int) {
  require_one_pipe("get_buf", pipe);
  require_range("get_buf: the id", id, 0, 31);
  Mutex& mutex = core->mutexes[id];
  REQUIRE(mutex.holder < 0, "mutex %d is taken again before it is released", id);
  if (mutex.last_holder != pipe) acquire(pipe, mutex.released);
  mutex.holder = pipe;
}

void rls_buf(pipe_t pipe, int id, int) {
  require_range("rls_buf: the id", id, 0, 31);
  Mutex& mutex = core->mutexes[id];
  REQUIRE(mutex.holder == pipe, "pipe %s releases mutex %d without holding it", name_of(pipe), id);
  mutex = {-1, pipe, after(pipe)};
}

// asc_sync_intra_arrive. To the cube core, the ids of the second vector core start at 16.
void set_intra_block(pipe_t pipe, int id) {
  require_one_pipe("set_intra_block", pipe);
  require_range("set_intra_block: the id", id, 0, core->is_cube() ? 31 : 15);
  auto& other = core->block.cores[core->is_cube() ? 1 + id / 16 : 0];
  REQUIRE(other, "set_intra_block needs both kinds of core");
  auto& signals = other->signals[core->is_cube() ? id % 16 : id + 16 * get_subblockid()];
  signals.push_back(after(pipe));
  REQUIRE(signals.size() <= kMostSignals, "the counter of cross-core flag %d can overflow", id);
}

void wait_intra_block(pipe_t pipe, int id) {
  require_one_pipe("wait_intra_block", pipe);
  require_range("wait_intra_block: the id", id, 0, core->is_cube() ? 31 : 15);
  auto& signals = core->signals[id];
  wait_until([&] { return !signals.empty(); }, "cross-core flag", id);
  acquire(pipe, signals.front());
  signals.pop_front();
}

void ffts_cross_core_sync(pipe_t pipe, uint64_t message) {
  require_one_pipe("ffts_cross_core_sync", pipe);
  REQUIRE(pipe != PIPE_S, "ffts_cross_core_sync does not take PIPE_S");
  const int mode = field(message, 4, 2), id = field(message, 8, 4);
  REQUIRE(mode < 2, "ffts_cross_core_sync: mode %d has no host version", mode);
  core->barrier_modes[id] = mode;
  REQUIRE(++core->arrivals[id] - core->waits[id] <= kMostSignals,
          "the counter of cross-core flag %d can overflow", id);
  join(core->block.barrier_clocks[id], after(pipe));
}

void wait_flag_dev(pipe_t pipe, int id) {
  require_range("wait_flag_dev: the id", id, 0, 15);
  const int round = ++core->waits[id];
  std::vector<const Core*> members;
  for (const Block& block : blocks) {
    for (const auto& other : block.cores) {
      if (other && is_member(*other, core->barrier_modes[id])) members.push_back(&*other);
    }
  }
  const auto has_arrived = [&](const Core* other) { return other->arrivals[id] >= round; };
  wait_until([&] { return std::all_of(members.begin(), members.end(), has_arrived); }, "barrier",
             id);
  acquire(pipe, core->block.barrier_clocks[id]);
}
