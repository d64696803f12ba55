// Runs a launch. Each core is a coroutine that runs until it has to wait, so a run repeats exactly
// and a deadlock is seen at once.
#include <asm/prctl.h>
#include <sys/syscall.h>
#include <ucontext.h>
#include <unistd.h>

#include <cstdarg>
#include <cstdio>
#include <memory>
#include <string>

#include "core.h"

namespace chip {
namespace {

using Entry = void (*)(const uint64_t* cells);
constexpr int64_t kKiB = 1024, kStackBytes = 8 * kKiB * kKiB;

struct Task {
  Core* core;
  Entry entry;
  std::unique_ptr<char[]> stack{};
  ucontext_t context{};
  const std::function<bool()>* is_ready = nullptr;
  std::string awaited{};
  bool is_done = false;
};

ucontext_t scheduler;
Task* running;
const uint64_t* arguments;
std::string failure;

std::string name_of(const Core& core) {
  const std::string kind =
      core.is_cube() ? "cube core" : "vector core " + std::to_string(core.place - 1);
  return "block " + std::to_string(core.block.index) + ", " + kind;
}

void run_core() {
  running->entry(arguments);
  require_clean_exit();
  running->is_done = true;
}

void resume(Task& task) {
  running = &task;
  core = task.core;
  if (!task.stack) {
    task.stack.reset(new char[kStackBytes]);
    getcontext(&task.context);
    task.context.uc_stack = {task.stack.get(), 0, kStackBytes};
    task.context.uc_link = &scheduler;
    makecontext(&task.context, run_core, 0);
  }
  syscall(SYS_arch_prctl, ARCH_SET_GS, core->is_cube() ? nullptr : core->ub.peek(0, 0));
  swapcontext(&scheduler, &task.context);
  if (task.is_done) task.stack.reset();
}

// Earlier blocks go first, so that few are in memory at once.
void run_all(std::deque<Task>& tasks) {
  while (failure.empty() && !tasks.empty()) {
    const auto next = std::find_if(tasks.begin(), tasks.end(), [](const Task& task) {
      return !task.is_done && (!task.is_ready || (*task.is_ready)());
    });
    if (next == tasks.end()) {
      failure = "deadlock: " + name_of(*tasks[0].core) + " waits for " + tasks[0].awaited;
      return;
    }
    resume(*next);
    while (!tasks.empty() && tasks[0].is_done) {
      Block& block = tasks[0].core->block;
      tasks.pop_front();
      if (!tasks.empty() && &tasks[0].core->block == &block) continue;
      for (Buffer* buffer : {&block.l1, &block.l0a, &block.l0b, &block.l0c}) buffer->release();
      for (auto& done : block.cores) {
        if (done) done->ub.release();
      }
    }
  }
}

}  // namespace

Core* core;
std::deque<Block> blocks;

// A register's load may run past the 248 KiB that a kernel has, into the 8 KiB that are reserved.
Core::Core(Block& block, int place)
    : block(block), place(place), ub("the UB", place ? 248 * kKiB : 0, place, 8 * kKiB) {}

Block::Block(int index, bool has_cube, int vector_count)
    : index(index),
      vector_count(vector_count),
      l1("L1", has_cube * 512 * kKiB),
      l0a("L0A", 64 * kKiB),
      l0b("L0B", 64 * kKiB),
      l0c("L0C", 256 * kKiB),
      scales_a("L0A's scales", 4 * kKiB),
      scales_b("L0B's scales", 4 * kKiB),
      bias("the bias table", 4 * kKiB),
      fix_buffer("fixpipe's buffer", 4 * kKiB),
      unit_flags(256) {
  for (int place = !has_cube; place <= vector_count; ++place) cores[place].emplace(*this, place);
}

void fail(const char* format, ...) {
  char text[2000];
  va_list values;
  va_start(values, format);
  std::vsnprintf(text, sizeof(text), format, values);
  va_end(values);
  failure = name_of(*core) + ": " + text;
  setcontext(&scheduler);
  __builtin_unreachable();
}

void wait_until(const std::function<bool()>& is_ready, const char* what, int id) {
  if (is_ready()) return;
  running->is_ready = &is_ready;
  running->awaited = std::string(what) + " " + std::to_string(id);
  swapcontext(&running->context, &scheduler);
  running->is_ready = nullptr;
}

// Returns the rule that was broken, or an empty text. An entry is null if its core has no program.
extern "C" const char* launch(int block_count, Entry cube, Entry vector, const uint64_t* cells,
                              const uint64_t* bounds, int allocation_count) {
  arguments = cells;
  failure.clear();
  allocations.clear();
  for (int i = 0; i < allocation_count; ++i)
    allocations.push_back({bounds[2 * i], bounds[2 * i + 1]});
  std::deque<Task> tasks;
  for (int index = 0; index < block_count; ++index) {
    for (auto& each : blocks.emplace_back(index, cube, !vector ? 0 : cube ? 2 : 1).cores) {
      if (each) tasks.push_back({&*each, each->is_cube() ? cube : vector});
    }
  }
  run_all(tasks);
  blocks.clear();
  return failure.c_str();
}

}  // namespace chip
