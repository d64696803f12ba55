// The engine's entry points, which Python calls through ctypes.
#pragma once

#include "host/chip/core.h"
#include "host/launch/interrupts.h"

namespace pypto {

// `cells` holds the block count, then an Argument per pointer, then the scalars.
// Returns null, or a fault that is valid until this thread's next launch.
extern "C" const Fault* pypto_launch(const Kernel* kernel, const int64_t* cells, const Host* host,
                                     Trace* trace, Print print);

// A launch that was packed in advance. Its cells follow it.
struct Prepared {
  decltype(&pypto_launch) launch;  // of the engine that the kernel was built for
  const Kernel* kernel;
  const Host* host;
  Print print;
  int64_t cell_count;

  const int64_t* cells() const { return reinterpret_cast<const int64_t*>(this + 1); }
};

// Runs `count` launches that lie one after another, up to the first fault. `started` counts them.
extern "C" const Fault* pypto_launch_row(const Prepared* first, int64_t count, int64_t* started);

}  // namespace pypto
