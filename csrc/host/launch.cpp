// Runs a kernel's blocks on PyTorch's threads, and reports the first fault to Python.
#include <atomic>
#include <cstdarg>
#include <cstdio>
#include <deque>
#include <mutex>
#include <optional>

#include "host/playback.h"

namespace pypto {

struct Run {
  Launch launch;
  Interrupts interrupts;
  std::vector<std::atomic<bool>> is_taken;  // per block
  FrozenWeights frozen = frozen_weights();
  std::shared_ptr<Recording> recording = Recording::find(launch);
  const bool plays = recording && recording->is_ready();
  std::atomic<int64_t> working_threads{0};
  std::atomic<int64_t> failed_block{INT64_MAX};  // the first
  std::mutex mutex{};
  Fault fault{};

  void report(const Fault& found) {
    const std::lock_guard<std::mutex> lock(mutex);
    if (found.block >= failed_block) return;
    fault = found;
    failed_block = found.block;
  }
};

namespace {

// The largest Ascend 950 has this many cube cores, and twice as many vector cores.
constexpr int64_t kMostCubeCores = 32;

std::atomic<int64_t> restarts{0}, playbacks{0};
thread_local bool is_launching = false;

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

void start_block(const Launch& launch, Block& block, int64_t index, Cores& cores) {
  const auto reset = [&](Buffer& buffer) {
    buffer.discard_pending();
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

// Each core runs until it has to wait, and then the next takes over.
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

// Returns false if the block must be run again.
bool try_block(Run& run, Block& block, int64_t index, const Regions& regions) {
  if (run.plays) return run.recording->play(index, regions, run.interrupts), true;
  const Launch& launch = run.launch;
  std::optional<Recorder> recorder;
  if (run.recording) recorder.emplace(*run.recording, index, regions);
  Cores cores;
  if (launch.trace) launch.trace->forget_chip();
  start_block(launch, block, index, cores);
  try {
    run_to_end(cores);
  } catch (const Restart&) {
    return false;
  }
  return true;
}

// A thread starts with its own range, whose data its cache may still hold from the last launch.
// Then it takes what the others have left, from the ends of their ranges.
void run_blocks_in_turn(Run& run, int64_t begin, int64_t end) {
  thread_local Block own_block;
  Block& block = own_block;
  const Regions regions = run.recording ? regions_of(run.launch, block) : Regions{};
  const int64_t count = run.launch.block_count;
  for (int64_t turn = 0; turn < count; ++turn) {
    const int64_t index = begin + turn < end ? begin + turn : (end - 1 - turn + count) % count;
    if (index > run.failed_block || run.is_taken[index] || run.is_taken[index].exchange(true))
      continue;
    while (!try_block(run, block, index, regions)) ++restarts;
    if (run.interrupts.poll()) return;
  }
}

void run_blocks_together(Launch& launch) {
  const int64_t limit = launch.kernel.cube ? kMostCubeCores : kVectorCores * kMostCubeCores;
  if (launch.block_count > limit) {
    fail(FaultKind::Deadlock, kNoArgument,
         "deadlock: this kernel's %ld blocks wait for one another, and at most %ld run at once",
         launch.block_count, limit);
  }
  std::deque<Block> blocks(launch.block_count);
  Cores cores;
  for (Block& block : blocks) {
    start_block(launch, block, launch.blocks.size(), cores);
    launch.blocks.push_back(&block);
  }
  run_to_end(cores);
}

void work(int64_t begin, int64_t end, void* context) {
  Run& run = *static_cast<Run*>(context);
  ++run.working_threads;
  try {
    start_products(run.frozen);
    run.launch.kernel.synchronizes_blocks ? run_blocks_together(run.launch)
                                          : run_blocks_in_turn(run, begin, end);
  } catch (const Fault& fault) {
    run.report(fault);
  } catch (const std::bad_alloc&) {
    run.report({int(FaultKind::Invalid), kNoArgument, -1, -1, 0, "out of memory"});
  }
  --run.working_threads;
  // No other thread can run Python's handlers, so this one stays until they are done.
  if (!run.interrupts.is_launching_thread()) return;
  if (!run.working_threads) return;
  const auto tired = std::chrono::steady_clock::now() + std::chrono::milliseconds(10);
  for (int64_t spins = 1; run.working_threads; ++spins) {
    if (spins % 1024) continue;
    std::this_thread::yield();
    if (std::chrono::steady_clock::now() < tired) continue;
    std::this_thread::sleep_for(std::chrono::microseconds(50));
    run.interrupts.poll();
  }
}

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

}  // namespace

void stop_if_asked(Core& core) {
  if (core.launch.trace) core.launch.trace->count_iterations(kTicksPerCheck);
  Run& run = *core.launch.run;
  if (run.interrupts.poll() || core.block.index > run.failed_block)
    fail(FaultKind::Invalid, kNoArgument, "the launch was stopped");
}

void fail(FaultKind kind, int argument, const char* format, ...) {
  Fault fault{int(kind), argument, -1, -1, 0, {}};
  va_list values;
  va_start(values, format);
  std::vsnprintf(fault.message, sizeof(fault.message), format, values);
  va_end(values);
  throw fault;
}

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
  if (cells[0] == 1 || trace || print || kernel->synchronizes_blocks || !host->parallel_for) {
    work(0, cells[0], &run);
  } else {
    host->parallel_for(0, run.launch.block_count, 1, work, &run);
  }
  is_launching = false;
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

extern "C" int64_t pypto_restarts() { return restarts; }
extern "C" int64_t pypto_playbacks() { return playbacks; }

}  // namespace pypto
