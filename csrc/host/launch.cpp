// Runs a kernel's blocks on PyTorch's threads, and reports the first fault to Python.
#include <atomic>
#include <cstdarg>
#include <cstdio>
#include <mutex>

#include "host/core.h"

namespace pypto {

// Mirrored in pypto_ops/targets/host/executable.py.
struct Fault {
  int kind;
  int argument;
  int site;
  int64_t block;
  char message[256];
};

using Task = void (*)(int64_t begin, int64_t end, void* context);
using ParallelFor = int (*)(int64_t begin, int64_t end, int64_t grain, Task task, void* context);

namespace {

struct Run {
  Launch launch;
  std::atomic<int64_t> next_block{0};
  std::mutex mutex{};
  bool has_failed = false;
  Fault fault{};
};

struct RunningCore {
  Core core;
  std::unique_ptr<Program> program;  // null once it has finished
};

bool resume(Program& program) {
  try {
    return program.resume();
  } catch (Fault& fault) {
    fault.site = program.site;
    throw;
  }
}

// Each core runs until it has to wait, and then the next takes over.
void run_block(const Launch& launch, Block& block) {
  for (Buffer& buffer : block.ub) buffer.discard_pending();
  for (Buffer& buffer : block.cube) buffer.discard_pending();
  block.signals = {};
  const Kernel& kernel = launch.kernel;
  RunningCore cores[] = {{{launch, block, true, 0}, {}},
                         {{launch, block, false, 0}, {}},
                         {{launch, block, false, 1}, {}}};
  if (kernel.cube) cores[0].program.reset(kernel.cube(cores[0].core));
  if (kernel.vector) cores[1].program.reset(kernel.vector(cores[1].core));
  if (kernel.cube && kernel.vector) cores[2].program.reset(kernel.vector(cores[2].core));

  for (;;) {
    const int64_t signals_before = block.signal_count;
    const Program* waiting = nullptr;
    for (auto& [core, program] : cores) {
      if (program && resume(*program)) program.reset();
      if (!waiting) waiting = program.get();
    }
    if (!waiting) return;
    if (block.signal_count == signals_before) {
      throw Fault{int(FaultKind::Deadlock), kNoArgument, waiting->site, 0,
                  "deadlock: no other core will send the signal that this one waits for"};
    }
  }
}

void work(int64_t, int64_t, void* context) {
  Run& run = *static_cast<Run*>(context);
  int64_t index = 0;
  const auto report = [&](Fault fault) {
    const std::lock_guard<std::mutex> lock(run.mutex);
    run.next_block = run.launch.block_count;
    fault.block = index;
    if (!run.has_failed || index < run.fault.block) run.fault = fault;
    run.has_failed = true;
  };
  try {
    thread_local Block block;
    forget_packed_operands();
    while ((index = run.next_block++) < run.launch.block_count) {
      block.index = index;
      run_block(run.launch, block);
    }
  } catch (const Fault& fault) {
    report(fault);
  } catch (const std::bad_alloc&) {
    report({int(FaultKind::Invalid), kNoArgument, -1, 0, "out of memory"});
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

}  // namespace

void fail(FaultKind kind, int argument, const char* format, ...) {
  Fault fault{int(kind), argument, -1, 0, {}};
  va_list values;
  va_start(values, format);
  std::vsnprintf(fault.message, sizeof(fault.message), format, values);
  va_end(values);
  throw fault;
}

// `cells` holds the block count, then an Argument per pointer, then the scalars.
// Returns null, or a fault that is valid until this thread's next launch.
extern "C" const Fault* pypto_launch(const Kernel* kernel, const int64_t* cells,
                                     ParallelFor parallel_for) {
  const auto* arguments = reinterpret_cast<const Argument*>(cells + 1);
  const auto* scalars = reinterpret_cast<const int64_t*>(arguments + kernel->pointer_count);
  Run run{{*kernel, cells[0], arguments, scalars, find_stable(*kernel, arguments)}};
  // Threads ignore the range that they are given and draw blocks, so a slow one holds up no other.
  if (run.launch.block_count == 1) {
    work(0, 1, &run);
  } else {
    parallel_for(0, run.launch.block_count, 1, work, &run);
  }
  if (!run.has_failed) return nullptr;
  thread_local Fault fault;
  return &(fault = run.fault);
}

}  // namespace pypto
