// Takes the place of a launch in Huawei's stub, and hands its arguments to board.py.
#pragma once

#include <stdint.h>
#include <stdlib.h>
#include <string.h>

struct half;
struct bfloat16_t;

struct Launch {
  uint32_t blocks;
  void* stream;

  template <class... T>
  void operator()(T... arguments) const {
    uint64_t cells[sizeof...(T)] = {};
    int count = 0;
    (memcpy(&cells[count++], &arguments, sizeof(T)), ...);
    using Callback = void (*)(const char*, uint32_t, void*, const uint64_t*, int);
    const auto callback = Callback(strtoull(getenv("FAKE_CALLBACK"), nullptr, 16));
    callback(STUB, blocks, stream, cells, count);
  }
};
