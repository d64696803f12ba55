#include "host/base/fault.h"

#include <cstdarg>
#include <cstdio>

namespace pypto {

void fail(FaultKind kind, int argument, const char* format, ...) {
  Fault fault{int(kind), argument, -1, -1, 0, {}};
  va_list values;
  va_start(values, format);
  std::vsnprintf(fault.message, sizeof(fault.message), format, values);
  va_end(values);
  throw fault;
}

}  // namespace pypto
