// What a kernel sees of its caller. Plain data only: this header crosses instruction sets and
// modules. mlx_commit/backends/contract.py lists each kernel's arrays.
#pragma once

#include <stdint.h>

namespace mlx_commit {

// In the order of backends/cpu.py.
enum class Type {
  kBool,
  kUint8,
  kUint16,
  kUint32,
  kUint64,
  kInt8,
  kInt16,
  kInt32,
  kInt64,
  kFloat16,
  kBfloat16,
  kFloat32,
  kFloat64,
};

constexpr int kTypeBytes[] = {1, 1, 2, 4, 8, 1, 2, 4, 8, 2, 2, 4, 8};

struct Tensor {
  void* data;  // null for an optional input that is absent
  Type type;
  int ndim;
  const int64_t* shape;
  const int64_t* strides;  // in elements; kernels need them for the logits alone
  int64_t size;
};

// One thread's share of a launch.
struct Task {
  const Tensor* inputs;
  const Tensor* outputs;
  const void* settings;
  void* scratch;
  int64_t begin;
  int64_t end;
};

// What the range of a task counts.
enum class Split {
  kElements,   // of the first input
  kRows,       // indices of its axis 0
  kPositions,  // indices of all but its last axis; it is logits, and is read in place
};

// Scratch holds this many columns more than the first input has, for whole-vector stores.
constexpr int kScratchSlack = 128;

struct Kernel {
  const char* name;
  void (*run)(const Task&);
  Split split;
  int64_t elements_per_thread;  // the least work that repays waking a thread
  int scratch_bytes_per_column;
};

}  // namespace mlx_commit
