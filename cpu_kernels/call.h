// A call as jmoe/backends/cpu/calls.py writes it: arrays, and numbers that describe them.
#pragma once

#include <cstddef>
#include <cstdint>
#include <string_view>
#include <vector>

#include "team.h"

namespace jmoe {

struct Array {
  void* data;
  int64_t bytes;
};

struct Call {
  std::string_view instruction_set;  // Empty for the best
  std::vector<int64_t> integers;
  std::vector<float> reals;
  std::vector<Array> arrays;
  Array result;
};

// Both throw std::invalid_argument unless every array has the size that the numbers give it.
void CallGroupedMatmul(const Call& call, Team team);
void CallRunExperts(const Call& call, Team team);

}  // namespace jmoe
