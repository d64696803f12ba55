// Loops that exist once for each dtype are half of the engine's build time, and a program uses few
// of them. So each dtype's loops are a library of their own, a *part*, which a kernel links to as
// targets/host/parts.py decides. A part installs its loops in a table when it is loaded.
#pragma once

#include <iterator>
#include <optional>

#include "host/base/types.h"

namespace pypto {

template <class Loops>
class DtypeTable {
 public:
  void install(DataType dtype, const Loops& loops) { entries_[int(dtype)] = loops; }

  const Loops& operator[](DataType dtype) const {
    if (!entries_[int(dtype)]) {
      fail(FaultKind::Invalid, kNoArgument,
           "a bug in pypto-ops: the kernel lacks the engine's loops for dtype %d", int(dtype));
    }
    return *entries_[int(dtype)];
  }

 private:
  std::optional<Loops> entries_[std::size(kDtypeSizes)];
};

}  // namespace pypto
