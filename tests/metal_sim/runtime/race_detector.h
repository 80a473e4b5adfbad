// Finds accesses to one byte, by two threads, that no barrier on that memory separates. It stands
// in for ThreadSanitizer's runtime, which knows nothing of Metal's barriers.
#pragma once

#include <cstddef>
#include <cstdint>

namespace sim::races {

enum class Memory {
  threadgroup,
  output,              // The kernel must write every byte.
  initialised_output,  // The launch had an init_value.
  padding,             // Lies before a misaligned input, where ASan's granules are too coarse.
};

// Forgets all memory. While disabled, `watch` does nothing.
void begin_launch(bool enabled);
void watch(const char* name, uintptr_t address, size_t size, Memory memory);
void begin_threadgroup();
void threadgroup_barrier(int memory_flags);
void simdgroup_barrier(unsigned simdgroup, int memory_flags);
void check_outputs_written();

}  // namespace sim::races
