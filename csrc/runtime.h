// Runs a kernel over whole arrays: makes them contiguous, and shares the rows among threads.
#pragma once

#include <string>
#include <vector>

#include "kernel.h"

namespace mlx_commit {

// What a launch does, whatever its arrays.
struct Call {
  const Kernel* kernel;
  std::string record;
  int max_threads;
  int input_count;  // with those that are absent
};

// A launch's inputs and then its outputs. The caller keeps their memory alive. The layouts share
// one allocation, since on a small canvas allocating costs more than the kernel does.
class Operands {
 public:
  Operands() {
    tensors_.reserve(kUsualCount);
    layouts_.reserve(4 * kUsualCount);
  }

  void add_absent() { tensors_.push_back({}); }

  template <typename Shape, typename Strides>
  void add(const void* data, Type type, const Shape& shape, const Strides& strides) {
    tensors_.push_back(
        {const_cast<void*>(data), type, static_cast<int>(shape.size()), nullptr, nullptr, 1});
    layouts_.insert(layouts_.end(), shape.begin(), shape.end());
    layouts_.insert(layouts_.end(), strides.begin(), strides.end());
  }

  // Completes the tensors, after the last has been added.
  std::vector<Tensor>& tensors();

 private:
  static constexpr int kUsualCount = 20;

  std::vector<Tensor> tensors_;
  std::vector<int64_t> layouts_;
};

void run(const Call& call, Operands operands);

}  // namespace mlx_commit
