// Runs the cores of one or more blocks as coroutines on one CPU thread.
#pragma once

#include <deque>
#include <memory>

#include "host/chip/core.h"

namespace pypto {

struct RunningCore {
  RunningCore(const Core& identity, ProgramFactory create) : core(identity), program(create(core)) {
    core.program = program.get();
  }

  Fault locate(Fault fault) const {
    fault.site = program->site;
    fault.block = core.block.index;
    return fault;
  }

  Core core;
  std::unique_ptr<Program> program;  // null once it has finished
};
using Cores = std::deque<RunningCore>;

// Resets `block`, and adds to `cores` those of its cores that the kernel uses.
void start_block(const Launch& launch, Block& block, int64_t index, Cores& cores);

// Each core runs until it has to wait, and then the next takes over. A round in which no core sends
// or receives a signal is a deadlock.
void run_to_end(Cores& cores);

}  // namespace pypto
