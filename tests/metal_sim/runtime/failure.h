#pragma once

#include <cstdarg>
#include <cstdio>
#include <cstdlib>

namespace sim {

// Ends the worker. The Python side turns what it printed into a KernelError.
[[noreturn]] __attribute__((format(printf, 1, 2))) inline void fail(const char* format, ...) {
  va_list arguments;
  va_start(arguments, format);
  std::vfprintf(stderr, format, arguments);
  va_end(arguments);
  std::_Exit(EXIT_FAILURE);
}

}  // namespace sim
