#include "host/launch/launch.h"

#include "host/launch/workers.h"

namespace pypto {

namespace {

std::atomic<int64_t> playbacks{0};
thread_local bool is_launching = false;

std::vector<bool> find_stable(const Kernel& kernel, const Argument* arguments) {
  std::vector<bool> is_stable(kernel.pointer_count, true);
  for (int writer = 0; writer < kernel.pointer_count; ++writer) {
    if (!kernel.written[writer]) continue;
    for (int i = 0; i < kernel.pointer_count; ++i) {
      if (arguments[i].begin < arguments[writer].end &&
          arguments[writer].begin < arguments[i].end) {
        is_stable[i] = false;
      }
    }
  }
  return is_stable;
}

bool can_restart(const Kernel& kernel, const std::vector<bool>& is_stable) {
  for (int i = 0; i < kernel.pointer_count; ++i) {
    if (kernel.read[i] && !is_stable[i]) return false;
  }
  return kernel.is_repeatable && !kernel.synchronizes_blocks;
}

void join(Run& run) {
  try {
    run.block_traces->join();
  } catch (const std::bad_alloc&) {
    run.report({int(FaultKind::Invalid), kNoArgument, -1, -1, 0, "out of memory"});
  }
}

}  // namespace

extern "C" const Fault* pypto_launch(const Kernel* kernel, const int64_t* cells, const Host* host,
                                     Trace* trace, Print print) {
  thread_local Fault fault;
  if (is_launching) {
    return &(fault = {int(FaultKind::Invalid), kNoArgument, -1, -1, 0,
                      "a signal handler cannot launch a kernel while another is running"});
  }
  const auto* arguments = reinterpret_cast<const Argument*>(cells + 1);
  const auto* scalars = reinterpret_cast<const int64_t*>(arguments + kernel->pointer_count);
  std::vector<bool> is_stable = find_stable(*kernel, arguments);
  const bool is_restartable = can_restart(*kernel, is_stable);
  Run run{{*kernel,
           cells[0],
           arguments,
           scalars,
           trace,
           print,
           std::move(is_stable),
           is_restartable,
           {},
           &run},
          Interrupts(*host),
          std::vector<std::atomic<bool>>(cells[0])};
  is_launching = true;
  const bool keeps_order = print || kernel->synchronizes_blocks || (trace && !run.block_traces);
  if (cells[0] == 1 || keeps_order || !host->parallel_for) {
    run_worker(0, cells[0], &run);
  } else {
    host->parallel_for(0, run.launch.block_count, 1, run_worker, &run);
  }
  is_launching = false;
  if (run.block_traces && run.failed_block == INT64_MAX && !run.interrupts.has_raised()) join(run);
  const bool has_ended = run.failed_block == INT64_MAX && !run.interrupts.has_raised();
  if (run.plays) {
    ++playbacks;
  } else if (run.recording) {
    run.recording->finish(has_ended);
  }
  if (has_ended) return nullptr;
  std::copy_n(run.interrupts.error, 3, run.fault.error);
  return &(fault = run.fault);
}

extern "C" const Fault* pypto_launch_row(const Prepared* first, int64_t count, int64_t* started) {
  // Each launch may be too short to look for signals itself.
  Interrupts interrupts(*first->host);
  for (const Prepared* next = first; *started < count;
       next = reinterpret_cast<const Prepared*>(next->cells() + next->cell_count)) {
    ++*started;
    if (const Fault* fault =
            next->launch(next->kernel, next->cells(), next->host, nullptr, next->print))
      return fault;
    if (interrupts.poll()) {
      thread_local Fault stop{};
      std::copy_n(interrupts.error, 3, stop.error);
      return &stop;
    }
  }
  return nullptr;
}

// Tests read this count.
extern "C" int64_t pypto_playbacks() { return playbacks; }

}  // namespace pypto
