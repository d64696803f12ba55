#include "host/parts.h"

#include <iterator>

namespace pypto {
namespace {

ElementwisePart elementwise_parts[std::size(kDtypeSizes)];
ProductsPart products_parts[std::size(kDtypeSizes)];

void require_part(bool is_installed, DataType dtype) {
  if (is_installed) return;
  fail(FaultKind::Invalid, kNoArgument,
       "a bug in pypto-ops: the kernel lacks the engine's loops for dtype %d", int(dtype));
}

}  // namespace

bool install(DataType dtype, const ElementwisePart& part) {
  elementwise_parts[int(dtype)] = part;
  return true;
}

bool install(DataType dtype, const ProductsPart& part) {
  products_parts[int(dtype)] = part;
  return true;
}

const ElementwisePart& elementwise_for(DataType dtype) {
  require_part(elementwise_parts[int(dtype)].unary, dtype);
  return elementwise_parts[int(dtype)];
}

const ProductsPart& products_for(DataType dtype) {
  require_part(products_parts[int(dtype)].microkernels, dtype);
  return products_parts[int(dtype)];
}

}  // namespace pypto
