// The calls between a compiled kernel and the worker that runs it. Kernels see no C library, so
// this header includes nothing.
#pragma once

namespace sim {

// What a thread can ask about its place in the grid.
enum class Attribute {
  thread_position_in_grid,
  thread_position_in_threadgroup,
  threadgroup_position_in_grid,
  threads_per_threadgroup,
  threadgroups_per_grid,
  threads_per_grid,
  thread_index_in_threadgroup,
  thread_index_in_simdgroup,
  simdgroup_index_in_threadgroup,
  simdgroups_per_threadgroup,
  threads_per_simdgroup,
};

enum class Scope { one_simdgroup, whole_threadgroup };
enum class Combine { sum, min, max, bit_and, bit_or, bit_xor };
enum class Scalar { float32, int32, uint32 };
enum class Lanes { all, up_to_own, before_own };

// Where in the kernel's source a barrier or a simd operation is.
struct Site {
  int line;
  int column;
};

extern "C" {
void sim_entry();  // The one function that the kernel defines.
unsigned long sim_buffer(int index);
unsigned sim_attribute(Attribute attribute, int axis);
void sim_declare_threadgroup(unsigned long address, unsigned long size, unsigned long name);
void sim_barrier(Scope scope, int memory_flags, Site site);
unsigned sim_shuffle(unsigned bits, unsigned lane, Site site);
unsigned sim_reduce(unsigned bits, Scalar type, Combine combine, Lanes lanes, Site site);
void sim_atomic_access(unsigned long address, bool reads, bool writes);
void sim_misaligned(unsigned long address, unsigned long alignment);
}

}  // namespace sim
