// Host memory aligned for vectors.
#pragma once

#include <sys/mman.h>

#include <cstdlib>
#include <cstring>
#include <memory>
#include <new>

#include "host/base/types.h"

namespace pypto {

class Storage {
 public:
  // Growing loses the contents: new memory is zero.
  char* reserve(int64_t bytes) {
    if (bytes > size_) grow(bytes, kPage);
    return data_.get();
  }

  // Reserves memory that should stay in the L2 cache. Small pages map unevenly to the cache's sets,
  // and a huge page does not.
  char* reserve_in_huge_pages(int64_t bytes) {
    if (bytes > size_) grow(bytes, bytes > kHugePage / 16 ? kHugePage : kPage);
    return data_.get();
  }

 private:
  static constexpr int64_t kPage = 4 << 10, kHugePage = 2 << 20;
  struct Free {
    void operator()(char* data) const { std::free(data); }
  };

  void grow(int64_t bytes, int64_t page) {
    bytes = round_up(bytes, page);
    char* const data = static_cast<char*>(std::aligned_alloc(page, bytes));
    if (!data) throw std::bad_alloc();
    if (page == kHugePage) madvise(data, bytes, MADV_HUGEPAGE);
    std::memset(data, 0, bytes);
    data_.reset(data);
    size_ = bytes;
  }

  std::unique_ptr<char, Free> data_;
  int64_t size_ = 0;
};

}  // namespace pypto
