// The values that a generated kernel computes with. Enumerations mirror pypto_ops/ir/enums.py.
#pragma once

#include <cstdint>
#include <initializer_list>

#define PYPTO_INLINE inline __attribute__((always_inline))

namespace pypto {

using std::int64_t;

enum class DataType {
  BOOL,
  INT8,
  INT16,
  INT32,
  INT64,
  UINT8,
  UINT16,
  UINT32,
  UINT64,
  INT4,
  FP16,
  BF16,
  FP32,
  FP8E4M3FN,
  FP8E5M2,
  FP8E8M0,
  HF8,
  FP4E2M1,
  FP4E1M2
};
enum class MemorySpace { Vec, Mat, Left, Right, Acc, Bias, Scaling, ScaleLeft, ScaleRight, SSBuf };
enum class TensorLayout { ND, DN, NZ, ZN, ZZ, NN };
enum class PipeType { S, V, M, MTE1, MTE2, MTE3, FIX };
enum class AccPhase { Unspecified, Partial, Final };
enum class STPhase { Unspecified, Partial, Final };
enum class AccToVecMode { SingleModeVec0, SingleModeVec1, DualModeSplitM, DualModeSplitN };
enum class AtomicType { AtomicNone, AtomicAdd };
enum class ReluPreMode { NoRelu, NormalRelu };
enum class RoundMode {
  CAST_NONE,
  CAST_RINT,
  CAST_ROUND,
  CAST_FLOOR,
  CAST_CEIL,
  CAST_TRUNC,
  CAST_ODD
};
enum class CrossCoreSyncMode { INTER_BLOCK, INTER_SUBBLOCK, INTRA_BLOCK, UNICAST_BLOCK };

enum class SyncCoreType { MIX, AIV_ONLY, AIC_ONLY };
enum class FillPadMode { NORMAL, EXPAND, INPLACE };
enum class QuantMode { SYM, ASYM };
enum class CacheLine { SINGLE_CACHE_LINE, ENTIRE_DATA_CACHE };
enum class DcciDst { AUTO, CACHELINE_OUT, CACHELINE_UB, CACHELINE_ALL, CACHELINE_ATOMIC };
enum class TilePad { null, zero, max, min };

// A 4-bit type has the size of a pair, which is the unit that memory is addressed in. The table is
// outside `size_of`, where the compiler would build it on the stack at every call.
constexpr int64_t kDtypeSizes[] = {1, 1, 2, 4, 8, 1, 2, 4, 8, 1, 2, 2, 4, 1, 1, 1, 1, 1, 1};
constexpr int64_t size_of(DataType dtype) { return kDtypeSizes[static_cast<int>(dtype)]; }

constexpr bool is_float(DataType dtype) { return dtype >= DataType::FP16; }
constexpr bool is_minifloat(DataType dtype) { return dtype >= DataType::FP8E4M3FN; }
constexpr bool is_4_bit(DataType dtype) {
  return dtype == DataType::INT4 || dtype >= DataType::FP4E2M1;
}

constexpr int64_t round_up(int64_t value, int64_t unit) { return (value + unit - 1) / unit * unit; }

// Why a launch stopped. Python reads these numbers.
enum class FaultKind { Invalid, OutOfBounds, Deadlock, Limit, Trap };
constexpr int kNoArgument = -1;

// Stops the launch. `argument` is the pointer parameter at fault, if there is one.
[[noreturn]] __attribute__((format(printf, 3, 4))) void fail(FaultKind kind, int argument,
                                                             const char* format, ...);

// How the engine holds an NZ or ZN tile: in fractals as declared, or in a linear layout. `Linear`
// keeps the direction of the declared layout's lines, and `LinearTransposed` takes the other axis.
// targets/host/placement.py chooses.
enum class Placement { Declared, Linear, LinearTransposed };

struct TileType {
  MemorySpace space;
  DataType dtype;
  TensorLayout layout;
  TilePad pad;
  int compact;
  int64_t rows, cols;
  Placement placement = Placement::Declared;
};

// One slot of a tile group.
struct Tile {
  TileType type;
  int64_t address;
  int64_t valid_rows, valid_cols;
  std::uint32_t mutexes;  // one bit per id
  int id;                 // among all of the kernel's slots
  int shape_site = -1;    // the statement that last set the valid shape
  bool is_slice = false;
};

// A tile variable. It is empty if the branch that assigns it was not taken.
class TileRef {
 public:
  TileRef() = default;
  explicit TileRef(Tile* tile) : tile_(tile) {}
  explicit operator bool() const { return tile_ != nullptr; }
  Tile& operator*() const {
    if (!tile_) fail(FaultKind::Invalid, kNoArgument, "a tile is used before it is assigned");
    return *tile_;
  }
  Tile* operator->() const { return &**this; }

 private:
  Tile* tile_ = nullptr;
};

// A place in global memory, kept as an argument and an offset so that it can be checked.
struct Pointer {
  int argument = kNoArgument;
  int64_t offset = 0;  // in bytes
};

using Indices = std::initializer_list<int64_t>;

// Valid for the call that it is passed to.
struct Tensor {
  Pointer pointer;
  DataType dtype;
  TensorLayout layout;
  Indices sizes, strides;
};

struct Scalar {
  bool is_real;
  int64_t integer;
  float real;

  template <class T>
  T as() const {
    return is_real ? static_cast<T>(real) : static_cast<T>(integer);
  }
};

inline Scalar integer(int64_t value) { return {false, value, 0}; }
inline Scalar real(float value) { return {true, 0, value}; }

// A tile, a scalar or nothing.
struct Operand {
  Operand() = default;
  Operand(TileRef ref) : tile(&*ref), is_given(true) {}
  Operand(Scalar value) : scalar(value), is_given(true) {}

  const Tile* tile = nullptr;
  Scalar scalar = {};
  bool is_given = false;
};

}  // namespace pypto
