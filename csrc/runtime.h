// Runs a kernel over whole arrays: makes them contiguous, and shares the rows among threads.
#pragma once

#include <string>
#include <vector>

#include "kernel.h"

namespace mlx_commit {

// An array's memory and layout. The caller keeps the memory alive.
struct Operand {
  void* data = nullptr;
  Type type = Type::kBool;
  std::vector<int32_t> shape;
  std::vector<int64_t> strides;
};

struct Launch {
  const Kernel* kernel;
  std::string settings;
  int max_threads;
  std::vector<Operand> inputs;
  std::vector<Operand> outputs;
};

void run(const Launch& launch);

}  // namespace mlx_commit
