#include "host/elementwise/table.h"

#include "host/base/dtype_table.h"

namespace pypto {
namespace {

DtypeTable<ElementwisePart> elementwise_parts;

}  // namespace

bool install(DataType dtype, const ElementwisePart& part) {
  elementwise_parts.install(dtype, part);
  return true;
}

const ElementwisePart& elementwise_part_for(DataType dtype) { return elementwise_parts[dtype]; }

}  // namespace pypto
