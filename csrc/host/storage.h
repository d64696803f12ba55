// Host memory aligned for vectors.
#pragma once

#include <cstring>
#include <memory>
#include <new>

#include "host/types.h"

namespace pypto {

class Storage {
 public:
  // Growing loses the contents: new memory is zero.
  char* reserve(int64_t bytes) {
    if (bytes > size_) {
      data_.reset(static_cast<char*>(operator new(bytes, kAlignment)));
      std::memset(data_.get(), 0, bytes);
      size_ = bytes;
    }
    return data_.get();
  }

 private:
  static constexpr std::align_val_t kAlignment{4096};
  struct Free {
    void operator()(char* data) const { operator delete(data, kAlignment); }
  };

  std::unique_ptr<char, Free> data_;
  int64_t size_ = 0;
};

}  // namespace pypto
