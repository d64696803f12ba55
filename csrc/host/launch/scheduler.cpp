#include "host/launch/scheduler.h"

namespace pypto {

void start_block(const Launch& launch, Block& block, int64_t index, Cores& cores) {
  const auto reset = [&](Buffer& buffer) {
    buffer.discard_deferred();
    if (launch.trace) launch.trace->fill(buffer.at(0), buffer.hull().end - buffer.at(0));
  };
  const Kernel& kernel = launch.kernel;
  for (Buffer& buffer : block.ub) reset(buffer);
  for (Buffer& buffer : block.cube) reset(buffer);
  reset(block.ssbuf);
  std::fill_n(block.signals, kCoresPerBlock, Signals{});
  block.index = index;
  if (kernel.cube) cores.emplace_back(Core{launch, block, true, 0}, kernel.cube);
  if (kernel.vector) cores.emplace_back(Core{launch, block, false, 0}, kernel.vector);
  if (kernel.cube && kernel.vector)
    cores.emplace_back(Core{launch, block, false, 1}, kernel.vector);
}

void run_to_end(Cores& cores) {
  for (;;) {
    bool has_moved = false;
    const RunningCore* waiting = nullptr;
    for (RunningCore& running : cores) {
      if (!running.program) continue;
      const int64_t signals_before = running.core.block.signal_count;
      try {
        if (running.program->resume()) running.program.reset();
      } catch (const Fault& fault) {
        throw running.locate(fault);
      }
      has_moved |= running.core.block.signal_count != signals_before;
      if (!waiting && running.program) waiting = &running;
    }
    if (!waiting) return;
    if (!has_moved) {
      throw waiting->locate(
          {int(FaultKind::Deadlock), kNoArgument, -1, -1, 0,
           "deadlock: no other core will send the signal that this one waits for"});
    }
  }
}

}  // namespace pypto
