// What PTO-ISA's CPU simulator lacks for our kernels: a launch, mutexes, cross-core flags, and
// moves between cores. Each core is a thread. A broken rule aborts the process.
#pragma once

#include <barrier>
#include <condition_variable>
#include <pto/pto-inst.hpp>

#define __ssbuf__

[[noreturn]] inline void trap() { std::abort(); }

namespace sim {

using namespace pto;

inline void check(bool holds, const char* rule) {
  if (holds) return;
  std::fprintf(stderr, "simulator: %s\n", rule);
  std::abort();
}

struct Block {
  char* l1;
  char* ub[2];
  int to_cube[32], to_vector[32];  // the second vector core's ids start at 16
  int between_vectors[16];
};

struct Chip {
  int cores[2];  // vector, then cube
  std::barrier<> everyone, same_kind[2];
  int between_blocks[2][16];
  std::mutex lock;
  std::condition_variable changed;
};

inline thread_local Chip* chip;
inline thread_local Block* block;
inline thread_local bool is_cube;
inline thread_local uint32_t held[8];  // the mutex ids of each pipe

template <bool HasCube, bool HasVector, class... Parameters>
auto launch(uint32_t count, void (*entry)(Parameters...)) {
  return [=](Parameters... arguments) {
    constexpr int kSubblocks = HasVector * (HasCube ? 2 : 1);
    const int vectors = count * kSubblocks, cubes = count * HasCube;
    Chip shared{{vectors, cubes},
                std::barrier(vectors + cubes),
                {std::barrier(vectors), std::barrier(cubes)}};
    std::vector<Block> blocks(count);
    cpu_sim::InitializeRuntime();
    cpu_sim::runtime_config().num_cores = count;
    const auto run = [&](uint32_t index, bool cube, uint32_t subblock) {
      NPUMemoryModel& memory = NPUMemoryModel::Instance();
      memory.Initialize(NPUArch::A5);
      cpu_sim::set_execution_context(index, subblock, cube ? 1 : kSubblocks);
      chip = &shared;
      block = &blocks[index];
      is_cube = cube;
      (cube ? block->l1 : block->ub[subblock]) = cube ? memory.GetL1Base() : memory.GetUBBase();
      chip->everyone.arrive_and_wait();
      entry(arguments...);
      for (uint32_t ids : held) check(ids == 0, "a mutex is still held");
      chip->everyone.arrive_and_wait();  // a core's memory lasts only as long as its thread
    };
    std::vector<std::jthread> cores;
    for (uint32_t index = 0; index < count; ++index) {
      if (HasCube) cores.emplace_back(run, index, true, 0);
      for (int i = 0; i < kSubblocks; ++i) cores.emplace_back(run, index, false, i);
    }
  };
}

inline void signal(int& counter) {
  const std::lock_guard guard(chip->lock);
  ++counter;
  chip->changed.notify_all();
}

inline void await(int& counter, int reaches, int takes) {
  std::unique_lock guard(chip->lock);
  check(chip->changed.wait_for(guard, std::chrono::minutes(2), [&] { return counter >= reaches; }),
        "a cross-core flag never came");
  counter -= takes;
}

// A flag that a group of cores all set and then all wait for.
struct Meeting {
  int* arrivals;
  int members, rounds;
};
inline thread_local Meeting meetings[16];

template <SyncCoreType Cores>
void sync_all() {
  (Cores == SyncCoreType::Mix ? chip->everyone : chip->same_kind[is_cube]).arrive_and_wait();
}

// The same tile in another core's memory.
template <class T>
T rebased(T tile, char* own, char* other) {
  tile.data() = (typename T::DType*)(other + ((char*)tile.data() - own));
  return tile;
}

template <ReluPreMode Relu, class Dst, class Src, class... Scale>
void send(int core, Dst& dst, Src& src, int row, int col, int rows, int cols, Scale... scale) {
  Dst there = rebased(dst, NPUMemoryModel::Instance().GetUBBase(), block->ub[core]);
  there.SetValidShape(rows, cols);
  if constexpr ((std::is_class_v<Scale> || ...)) {
    pto::TEXTRACT_FP<Dst, Src, Scale..., Relu>(there, src, scale..., row, col);
  } else {
    pto::TEXTRACT<Dst, Src, Relu>(there, src, scale..., uint16_t(row), uint16_t(col));
  }
}

template <AccToVecMode Mode, ReluPreMode Relu, class Dst, class Src, class... Scale>
void share(Dst& dst, Src& src, int row, int col, int rows, int cols, Scale... scale) {
  if constexpr (Mode == AccToVecMode::DualModeSplitM) {
    check(rows % 2 == 0, "DualModeSplitM needs an even number of rows");
    for (int i : {0, 1}) send<Relu>(i, dst, src, row + i * rows / 2, col, rows / 2, cols);
  } else if constexpr (Mode == AccToVecMode::DualModeSplitN) {
    check(cols % 32 == 0, "DualModeSplitN needs a multiple of 32 columns");
    for (int i : {0, 1}) send<Relu>(i, dst, src, row, col + i * cols / 2, rows, cols / 2);
  } else {
    send<Relu>(Mode == AccToVecMode::SingleModeVec1, dst, src, row, col, rows, cols, scale...);
  }
}

template <STPhase, class Dst, class Src, AccToVecMode Mode, ReluPreMode Relu, class... Word>
void move(Dst& dst, Src& src, Word... scale) {
  share<Mode, Relu>(dst, src, 0, 0, src.GetValidRow(), src.GetValidCol(), scale...);
}

template <STPhase, class Dst, class Src, class Scales, AccToVecMode Mode, ReluPreMode Relu>
void move(Dst& dst, Src& src, Scales scales) {
  share<Mode, Relu>(dst, src, 0, 0, src.GetValidRow(), src.GetValidCol(), scales);
}

// The simulator wants equal valid shapes, which the device does not.
template <class Dst, class Src>
void move(Dst dst, Src src) {
  const bool by_both = Src::Loc == TileType::Vec;
  const unsigned rows = std::min(dst.GetValidRow(), by_both ? src.GetValidRow() : ~0u);
  const unsigned cols = std::min(dst.GetValidCol(), by_both ? src.GetValidCol() : ~0u);
  dst.SetValidShape(rows, cols);
  src.SetValidShape(rows, cols);
  pto::TMOV(dst, src);
}

template <class Dst, class Src, AccToVecMode Mode, ReluPreMode Relu>
void extract(Dst& dst, Src& src, int row, int col) {
  const bool splits = Mode == AccToVecMode::DualModeSplitM || Mode == AccToVecMode::DualModeSplitN;
  share<Mode, Relu>(dst, src, row, col, splits ? src.GetValidRow() : dst.GetValidRow(),
                    splits ? src.GetValidCol() : dst.GetValidCol());
}

template <class Dst, class Src, AccToVecMode Mode, ReluPreMode Relu>
void extract(Dst& dst, Src& src, uint64_t scale, int row, int col) {
  share<Mode, Relu>(dst, src, row, col, dst.GetValidRow(), dst.GetValidCol(), scale);
}

template <class T>
T in_own_block(T& tile) {
  if (T::Loc != TileType::Mat) return tile;
  return rebased(tile, NPUMemoryModel::Instance().GetL1Base(), block->l1);
}

template <class Dst, class Src>
void extract(Dst& dst, Src& src, int row, int col) {
  Dst there = in_own_block(dst);
  pto::TEXTRACT(there, src, row, col);
}

template <class Dst, class Src>
void insert(Dst& dst, Src& src, int row, int col) {
  if constexpr (Dst::SFractal == SLayout::ColMajor && Src::SFractal == SLayout::RowMajor) {
    // Fractals are placed as they are, so a ZN tile is filled as its NZ transpose.
    Tile<Dst::Loc, typename Dst::DType, Dst::Cols, Dst::Rows, BLayout::ColMajor, Dst::Cols,
         Dst::Rows, SLayout::RowMajor>
        transposed;
    transposed.data() = dst.data();
    insert(transposed, src, row, col);
  } else {
    Dst there = in_own_block(dst);
    pto::TINSERT(there, src, row, col);
  }
}

template <class Dst, class Src, ReluPreMode Relu>
void insert(Dst& dst, Src& src, int row, int col) {
  pto::TINSERT<Dst, Src, Relu>(dst, src, uint16_t(row), uint16_t(col));
}

// The simulator's store picks a scale by the row.
template <class Src, class Window, class Scales, AtomicType, ReluPreMode Relu>
void store_by_column(Window& dst, Src& src, Scales& scales) {
  using T = typename Window::RawDType;
  using Rows = Tile<TileType::Vec, T, Src::Rows, Src::Cols, BLayout::RowMajor, DYNAMIC, DYNAMIC>;
  std::vector<T> storage(Rows::Numel);
  Rows staged(src.GetValidRow(), src.GetValidCol());
  staged.data() = storage.data();
  pto::TEXTRACT_FP<Rows, Src, Scales, Relu>(staged, src, scales, 0, 0);
  pto::TSTORE(dst, staged);
}

// The simulator clears the whole tile first, where the device leaves what is outside the valid
// part.
template <class Dst, class Window>
void load(Dst& dst, Window& src) {
  std::vector<typename Dst::DType> storage(Dst::Numel);
  Dst staged = dst;
  staged.data() = storage.data();
  pto::TLOAD(staged, src);
  pto::TMOV(dst, staged);
}

// The simulator scrambles the rows of a mask whose valid part is narrower than the source's shape.
template <class Mask, class Src>
void compare(Mask mask, Src& src, typename Src::DType value, CmpMode mode) {
  mask.SetValidShape(mask.GetValidRow(), Src::Cols / 8);
  pto::TCMPS(mask, src, value, mode);
}

// The simulator runs a mask's rows together, where the device starts each at the tile's pitch.
template <class T, class Mask, class Scratch>
void select(T dst, Mask mask, T first, T second, Scratch& scratch) {
  const unsigned rows = dst.GetValidRow();
  dst.SetValidRow(1);
  for (unsigned row = 0; row < rows; ++row) {
    pto::TSEL(dst, mask, first, second, scratch);
    for (T* tile : {&dst, &first, &second}) tile->data() += T::Cols;
    mask.data() += Mask::Cols;
  }
}

// The simulator wants both tiles declared with one height. It also sums a whole row from left to
// right, which rounds worse than the device, where each 256-byte register is summed first.
template <class Dst, class Src, class Scratch>
void row_sum(Dst& dst, Src& src, Scratch& scratch) {
  using T = typename Src::DType;
  constexpr unsigned kLanes = 256 / sizeof(T);
  std::vector<T> totals(src.GetValidRow());
  for (unsigned col = 0; col < src.GetValidCol(); col += kLanes) {
    Tile<TileType::Vec, T, Dst::Rows, Src::Cols, BLayout::RowMajor, DYNAMIC, DYNAMIC> part(
        src.GetValidRow(), std::min(kLanes, src.GetValidCol() - col));
    part.data() = src.data() + col;
    pto::TROWSUM(dst, part, scratch);
    for (size_t row = 0; row < totals.size(); ++row) totals[row] += dst.data()[row];
  }
  std::copy(totals.begin(), totals.end(), dst.data());
}

// The simulator lacks the form that has a scratch tile.
template <class Dst, class Scratch, class T, int Descending>
void count(Dst& dst, T start, Scratch&) {
  pto::TCI<Dst, T, Descending>(dst, start);
}

// The device clears the destination first.
template <class Dst, class Src, class Indices>
void scatter(Dst& dst, Src& src, Indices& indices) {
  std::fill_n(dst.data(), Dst::Numel, typename Dst::DType(0));
  pto::TSCATTER(dst, src, indices);
}

// A core runs its ops in order, so phases have nothing to do.
template <AccPhase = AccPhase::Unspecified, class... Tiles>
void matmul_acc(Tiles&... tiles) {
  pto::TMATMUL_ACC(tiles...);
}

template <AccPhase = AccPhase::Unspecified, class... Tiles>
void matmul_bias(Tiles&... tiles) {
  pto::TMATMUL_BIAS(tiles...);
}

}  // namespace sim

#define TLOAD sim::load
#define TMOV sim::move
#define TEXTRACT sim::extract
#define TINSERT sim::insert
#define TSTORE_FP sim::store_by_column
#define TCMPS sim::compare
#define SYNCALL sim::sync_all
#define TSEL sim::select
#define TROWSUM sim::row_sum
#define TCI sim::count
#define TSCATTER sim::scatter
#define TMATMUL_ACC sim::matmul_acc
#define TMATMUL_BIAS sim::matmul_bias

// The simulator has no cache, and its instructions do not read the vector mask.
enum { SINGLE_CACHE_LINE, ENTIRE_DATA_CACHE, CACHELINE_OUT, CACHELINE_UB };
inline void set_mask_count() {}
#define set_ctrl(...)
#define set_atomic_none()
#define set_loop_size_outtoub(...)
#define set_loop_size_ubtoout(...)

inline void get_buf(pipe_t pipe, int id, int) {
  sim::check(!(sim::held[pipe] >> id & 1), "one pipe took a mutex twice");
  sim::held[pipe] |= 1u << id;
}

inline void rls_buf(pipe_t pipe, int id, int) {
  sim::check(sim::held[pipe] >> id & 1, "a pipe released a mutex that it did not hold");
  sim::held[pipe] &= ~(1u << id);
}

inline void set_intra_block(pipe_t, int id) {
  sim::signal(sim::is_cube ? sim::block->to_vector[id]
                           : sim::block->to_cube[id + 16 * get_subblockid()]);
}

inline void wait_intra_block(pipe_t, int id) {
  using sim::block;
  sim::await(sim::is_cube ? block->to_cube[id] : block->to_vector[id + 16 * get_subblockid()], 1,
             1);
}

inline int getFFTSMsg(int mode, int id) { return 16 * mode + id; }

inline void ffts_cross_core_sync(pipe_t, int message) {
  using namespace sim;
  const int id = message % 16;
  const bool in_block = message / 16 == 1;
  meetings[id].arrivals =
      in_block ? &block->between_vectors[id] : &chip->between_blocks[is_cube][id];
  meetings[id].members = in_block ? 2 : chip->cores[is_cube];
  sim::signal(*meetings[id].arrivals);
}

inline void wait_flag_dev(pipe_t, int id) {
  sim::Meeting& meeting = sim::meetings[id];
  sim::await(*meeting.arrivals, meeting.members * ++meeting.rounds, 0);
}
