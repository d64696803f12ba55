#include "host/gemm/simd/table.h"

#include "host/base/dtype_table.h"

namespace pypto {
namespace {

DtypeTable<GemmPart> gemm_parts;

}  // namespace

bool install(DataType dtype, const GemmPart& part) {
  gemm_parts.install(dtype, part);
  return true;
}

const GemmPart& gemm_part_for(DataType dtype) { return gemm_parts[dtype]; }

}  // namespace pypto
