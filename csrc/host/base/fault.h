// The exception that stops a launch. `fail`, in types.h, throws it.
#pragma once

#include "host/base/types.h"

namespace pypto {

// targets/host/executable.py mirrors this.
struct Fault {
  int kind;
  int argument;
  int site;
  int shape_site;  // where the valid shape of the tile involved was set
  int64_t block;
  char message[256];
  void* error[3] = {};  // a Python exception's type, value and traceback
};

}  // namespace pypto
