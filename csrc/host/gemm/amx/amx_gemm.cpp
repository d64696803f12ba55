#if defined(__AMX_TILE__)
#include "host/gemm/amx/amx_gemm.h"

#include <sys/syscall.h>
#include <unistd.h>

#include "host/gemm/amx/drain.h"
#include "host/gemm/common/packed_cache.h"
#include "host/gemm/common/prefetch.h"
#include "host/gemm/common/shapes.h"

namespace pypto::amx {
namespace {

// The packed operand is taken in passes along K that leave room to spare in the L2 cache.
constexpr int64_t kBytesInPass = 1200 << 10;
// A longer chain of sums would round worse than PyTorch does, if an operand is sparse.
constexpr int64_t kDepthInPieces = 768;

// The streamed operand of the last GEMM, if it is stable and small. When the next GEMM streams the
// same operand, it is packed here once and then reused.
struct RepeatedRows {
  static constexpr int64_t kMostBytes = 128 << 10;

  View operand;
  char* data = nullptr;
  Exponents exponents;
  Storage strips;
};

struct Workspace {
  RepeatedRows repeated;
  Storage strips, strip, partial, scratch;
  PackedCache cache;
  PrefetchQueue prefetch_queue;
};

__attribute__((noinline)) Workspace& workspace() {
  thread_local Workspace own;
  return own;
}

// Linux gives a process the unit's registers only on request.
bool is_permitted() {
  constexpr int kRequestPermission = 0x1023, kTileData = 18;
  static const bool answer = syscall(SYS_arch_prctl, kRequestPermission, kTileData) == 0;
  return answer;
}

auto& block_kernels(DataType dtype) {
  switch (dtype) {
    case DataType::FP32:
      return kBlockKernels<DataType::FP32>;
    case DataType::FP16:
      return kBlockKernels<DataType::FP16>;
    case DataType::BF16:
      return kBlockKernels<DataType::BF16>;
    default:
      return kBlockKernels<DataType::INT8>;
  }
}

// Lines that straddle cache lines load slowly, which outweighs a copy if they are read often.
bool can_read_in_place(const View& strip, int64_t lanes) {
  const bool is_aligned =
      (reinterpret_cast<std::intptr_t>(strip.data) | strip.line_bytes()) % kLineBytes == 0;
  return pieces_of(strip.dtype) == 1 && strip.is_row_major() && strip.rows % kSquareLines == 0 &&
         strip.cols % chunk_depth(strip.dtype) == 0 && (is_aligned || lanes <= 64);
}

struct Packed {
  const char* strips;
  int64_t rows;
  Exponents exponents;
};

// A header precedes a frozen weight's strips, and each pass of a packed operand.
struct alignas(kLineBytes) Header {
  bool is_packed;
  Exponents exponents;
};

// Rows that are packed into strips already. The first row may be in the second half of its strip.
struct PackedRows {
  const char* data = nullptr;
  int64_t strip_bytes = 0, first_row = 0;
  Exponents exponents;

  const char* at(int64_t row) const {
    row += first_row;
    return data + row / kStripRows * strip_bytes + row % kStripRows * kLineBytes;
  }
  const char* last_strip_of(int64_t row) const {
    return data + (first_row + row + kSquareLines) / kStripRows * strip_bytes;
  }
};

// The rows of one pass.
struct Rows {
  View view;
  View next;  // the next pass's rows, to prefetch; empty if they are cached
  PackedRows ready = {};
};

// Returns how many rows are done. `cold` is the output, to be prefetched, or empty if it is cached.
int64_t multiply_pass(Drain& drain, const Rows& given, const Packed& lanes, const View& cold) {
  Workspace& own = workspace();
  const View& rows = given.view;
  const auto& kernels = block_kernels(rows.dtype);
  const int64_t bytes = strip_bytes(rows), chunks = chunks_in(rows);
  const int64_t block_steps = chunks * steps_of(rows.dtype);
  const int64_t steps = round_up(lanes.rows, kStripRows) / kStripRows * block_steps;
  int64_t row = 0;
  for (int64_t count = 0; row < rows.rows; row += count) {
    count = std::min(kStripRows, rows.rows - row);
    const View strip = rows.part(row, 0, count, rows.cols);
    Strips strips{nullptr,      kLineBytes, kSquareBytes, chunk_bytes(rows.dtype),
                  lanes.strips, chunks,     nullptr,      0};
    Exponents exponents;
    if (const PackedRows& ready = given.ready; ready.data) {
      strips.rows = ready.at(row), strips.half_bytes = ready.at(row + kSquareLines) - ready.at(row);
      exponents = ready.exponents;
    } else if (can_read_in_place(strip, lanes.rows)) {
      strips.rows = strip.data, strips.row_bytes = strip.line_bytes();
      strips.half_bytes = kSquareLines * strips.row_bytes, strips.chunk_bytes = kLineBytes;
    } else {
      char* const packed = own.strip.reserve(bytes);
      exponents = pack(packed, strip, Role::Rows, own.scratch);
      strips.rows = packed;
    }
    if (!can_multiply_in_pieces(exponents, lanes.exponents)) break;

    if (!given.next.empty()) {
      own.prefetch_queue.clear();
      if (!cold.empty()) own.prefetch_queue.add(cold.part(row, 0, count, cold.cols));
      if (!given.ready.data) {
        own.prefetch_queue.add_next_band(rows, row, kStripRows, given.next);
      } else if (row + count < rows.rows) {
        own.prefetch_queue.add(as_cache_lines(given.ready.last_strip_of(row + count), bytes));
      } else {
        own.prefetch_queue.add(given.next);
      }
      strips.prefetches_per_step = (own.prefetch_queue.size() + steps - 1) / steps;
    }
    for (int64_t lane = 0; lane < lanes.rows; lane += kStripRows, strips.lanes += bytes) {
      const int64_t width = std::min(kStripRows, lanes.rows - lane);
      if (strips.prefetches_per_step)
        strips.prefetches = own.prefetch_queue.take(strips.prefetches_per_step * block_steps);
      kernels[count > kSquareLines][width > kSquareLines](strips);
      drain.take(row, lane, count, width);
    }
  }
  drain.finish();
  return row;
}

// `rows` is the pass that starts at `k`. The result prefetches only the first strip that follows.
Rows frozen_rows(const Operand& operand, const View& rows, int64_t k) {
  const auto& header = *reinterpret_cast<const Header*>(operand.frozen->packed);
  const auto from = [&](int64_t start) {
    return PackedRows{
        operand.frozen->packed + sizeof(Header) + strip_bytes(rows.part(0, 0, 0, start)),
        strip_bytes(operand.view), operand.frozen->first_column, header.exponents};
  };
  const char* const next = k + rows.cols < operand.view.cols ? from(k + rows.cols).last_strip_of(0)
                                                             : from(0).last_strip_of(rows.rows);
  return {rows, as_cache_lines(next, strip_bytes(rows)), from(k)};
}

Rows rows_of_pass(const Operand& operand, int64_t k, int64_t step) {
  const View rows =
      operand.view.part(0, k, operand.view.rows, std::min(step, operand.view.cols - k));
  if (!operand.is_stable) return {rows, {}};
  if (operand.frozen) return frozen_rows(operand, rows, k);
  RepeatedRows& last = workspace().repeated;
  if (!(last.operand == rows) || bytes_of_strips(rows) > RepeatedRows::kMostBytes) {
    last.operand = rows, last.data = nullptr;
    return {rows, next_pass(operand.view, k, step)};
  }
  if (!last.data) {
    last.data = last.strips.reserve(bytes_of_strips(rows));
    last.exponents = pack(last.data, rows, Role::Rows, workspace().scratch);
  }
  return {rows, {}, {last.data, strip_bytes(rows), 0, last.exponents}};
}

// The depth of each pass, chosen so that K is divided as evenly as possible.
int64_t pass_depth(const View& lanes) {
  const int64_t chunks = chunks_in(lanes), depth = chunk_depth(lanes.dtype);
  int64_t most = std::max<int64_t>(1, kBytesInPass * chunks / bytes_of_strips(lanes));
  if (pieces_of(lanes.dtype) > 1) most = std::min(most, kDepthInPieces / depth);
  const int64_t passes = (chunks + most - 1) / most;
  return (chunks + passes - 1) / passes * depth;
}

// out (+)= rows * lanes^T, or the transpose of that if `transposes`. Both operands have K as their
// columns.
int64_t multiply_in_passes(const Target& target, bool transposes, const Operand& streamed,
                           const Operand& other) {
  Workspace& own = workspace();
  const View &rows = streamed.view, &lanes = other.view;
  const int64_t depth = lanes.cols, step = pass_depth(lanes);
  const int64_t pass_bytes = sizeof(Header) + bytes_of_strips(lanes.part(0, 0, lanes.rows, step));
  const int64_t bytes = (depth + step - 1) / step * pass_bytes;
  const bool caches = other.is_stable && bytes <= PackedCache::kMaxBytes;
  const auto [start, is_known] =
      caches ? own.cache.find(lanes, bytes)
             : PackedCache::Entry{own.strips.reserve_in_huge_pages(pass_bytes), false};
  for (int64_t at = 0; caches && !is_known && at < bytes; at += pass_bytes)
    new (start + at) Header{};

  const SumsView whole(target.top, target.bottom);
  // A target in two halves lies in the UBs, which are in the cache already.
  const View cold = !target.bottom.empty() ? View{}
                    : transposes           ? target.top.transposed()
                                           : target.top;
  SumsView partial;
  if (step < depth) {
    const int64_t stride = round_up(lanes.rows, kSquareLines) | kSquareLines;
    partial = View{own.partial.reserve(4 * rows.rows * stride), DataType::UINT32, rows.rows,
                   lanes.rows, stride};
  }
  const Registers registers;
  for (int64_t k = 0, at = 0;; k += step, at += caches * pass_bytes) {
    const int64_t count = std::min(step, depth - k);
    const bool is_last = k + count == depth;
    auto& header = *reinterpret_cast<Header*>(start + at);
    char* const strips = start + at + sizeof(Header);
    if (!caches || !header.is_packed)
      header = {true, pack(strips, lanes.part(0, k, lanes.rows, count), Role::Lanes, own.scratch)};
    const SumsView earlier = k > 0 ? partial : target.accumulates ? whole : SumsView();
    Drain drain(is_last ? whole : partial, earlier, transposes && is_last, !is_float(rows.dtype));
    const int64_t done =
        multiply_pass(drain, rows_of_pass(streamed, k, step),
                      {strips, lanes.rows, header.exponents}, is_last ? cold : View{});
    if (is_last) return done;
    if (done < rows.rows) return 0;
  }
}

}  // namespace

bool is_profitable(const View& left, const View& right) {
  const int64_t m = left.rows, k = left.cols, n = right.cols;
  // AMX has three overheads: packing an element, draining a sum and waking the unit. Each is given
  // as the number of multiplies that the unit must do to win it back.
  const auto pays = [&](int64_t packing, int64_t draining, int64_t waking) {
    return m * n * k >= packing * (m + n) * k + draining * m * n + waking && is_permitted();
  };
  switch (left.dtype) {
    case DataType::BF16:
    case DataType::INT8:
      // The SIMD GEMV reads a [K, N] operand in place, while AMX would have to pack it.
      return (right.by_columns || !suits_gemv(left, right)) && pays(2, 8, 4096);
    case DataType::FP16:
      return pays(9, 8, 16384);
    case DataType::FP32:
      return pays(24, 20, 32768);
    default:
      return false;
  }
}

int64_t multiply(const Target& target, const Operand& left, const Operand& right) {
  const View &a = left.view, &b = right.view;
  const auto try_transposed = [&](std::optional<FrozenPart> frozen) {
    return multiply_in_passes(target, true, {b.transposed(), right.is_stable, frozen}, left) ==
           b.cols;
  };
  // Streaming a frozen weight's strips gives the transposed product, and transposing it back pays
  // only with a long K. One extreme value rules out all of the weight's strips. The paths below are
  // then tried, where that value affects only its own tile.
  if (right.frozen && !target.accumulates && a.cols > a.rows && try_transposed(right.frozen))
    return a.rows;
  if (!target.accumulates && is_better_transposed(a, b)) return try_transposed({}) ? a.rows : 0;
  return multiply_in_passes(target, false, left, {b.transposed(), right.is_stable});
}

int64_t frozen_bytes(const View& weight) { return sizeof(Header) + bytes_of_strips(weight); }

void freeze(char* packed, const View& weight) {
  new (packed) Header{true, pack(packed + sizeof(Header), weight, Role::Rows, workspace().scratch)};
}

void clear_packed_cache() {
  workspace().cache.clear();
  workspace().repeated.operand = {};
}

}  // namespace pypto::amx
#endif
