// Takes the place of a launch in the fake bisheng, and logs what the stub passed as a JSON list.
#pragma once

#include <cmath>
#include <csignal>
#include <cstdint>
#include <cstdio>
#include <cstdlib>
#include <type_traits>

#include "acl/acl.h"

#define __global__
#define __gm__
#define AICORE

struct Recorder {
  uint32_t blocks;
  void* stream;

  template <class... T>
  void operator()(T... arguments) const {
    if (const char* refusal = std::getenv("FAKE_REFUSAL")) {
      last_error = std::atoi(refusal);
      return;
    }
    if (const char* number = std::getenv("FAKE_SIGNAL")) std::raise(std::atoi(number));
    std::FILE* log = std::fopen(std::getenv("FAKE_LAUNCHES"), "a");
    std::fprintf(log, "[%u", blocks);
    print(log, stream);
    (print(log, arguments), ...);
    std::fprintf(log, "]\n");
    std::fclose(log);
  }

  template <class T>
  static void print(std::FILE* log, T value) {
    if constexpr (std::is_floating_point_v<T>) {
      std::isinf(value) ? std::fprintf(log, ", Infinity") : std::fprintf(log, ", %.9e", value);
    } else if constexpr (std::is_signed_v<T>) {
      std::fprintf(log, ", %lld", (long long)value);
    } else {
      std::fprintf(log, ", %llu", (unsigned long long)value);
    }
  }
};
