// What a kernel sees of its caller. Plain data only: this header crosses instruction sets and
// modules. mlx_commit/contract/ declares each kernel, and explains the terms.
#pragma once

#include <stdint.h>

namespace mlx_commit {

// In the order of backends/signatures.py.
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
  kComplex64,  // which no kernel takes
};

constexpr int kTypeBytes[] = {1, 1, 2, 4, 8, 1, 2, 4, 8, 2, 2, 4, 8, 8};

struct Tensor {
  void* data;  // null for an optional input that is absent
  Type type;
  int ndim;
  const int64_t* shape;
  const int64_t* strides;  // in elements; needed only for an operand that is read in place
  int64_t size;
};

// One thread's share of a launch.
struct Task {
  const Tensor* inputs;
  const Tensor* outputs;
  const void* record;  // of the settings
  int64_t units;       // of the whole launch
  void* scratch;
  int64_t begin;
  int64_t end;
  int phase = 0;
};

enum class Unit { kElement, kRow, kPosition };

// Scratch holds this many columns more than the kernel's width, for whole-vector stores.
constexpr int kScratchSlack = 128;

struct Kernel {
  const char* name;
  void (*run)(const Task&);
  Unit unit;
  int across;         // the input, or else the output, whose last axis is a unit's width
  uint32_t in_place;  // a bit for each input that is not made contiguous
  int64_t grain;      // the least work that repays waking a thread
  int scratch;        // bytes for each column
  int shares;         // the pieces that each thread's work is cut into
  int phases = 1;     // how often it is run over all the units
  bool overwrites;    // whether the output may take the first input's memory
};

}  // namespace mlx_commit
