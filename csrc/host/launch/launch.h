// The engine's entry point, which Python calls through ctypes.
#pragma once

#include "host/chip/core.h"
#include "host/launch/interrupts.h"

namespace pypto {

// `cells` holds the block count, then an Argument per pointer, then the scalars.
// Returns null, or a fault that is valid until this thread's next launch.
extern "C" const Fault* pypto_launch(const Kernel* kernel, const int64_t* cells, const Host* host,
                                     Trace* trace, Print print);

}  // namespace pypto
