// Serves launches from stdin until it closes, or until a kernel fails. See worker.py for the
// other end of the protocol.
#include <dlfcn.h>
#include <sys/time.h>

#include <cfenv>
#include <csignal>
#include <cstring>
#include <memory>
#include <string>
#include <vector>

#include "failure.h"
#include "race_detector.h"
#include "scheduler.h"

namespace sim {
namespace {

constexpr int kCpuSecondsPerLaunch = 120;

enum class Role : uint64_t { input, output, initialised_output };

struct Buffer {
  std::string name;
  Role role;
  uint64_t padding;  // Puts the bytes at their real address modulo 16.
  uint64_t origin;   // Where element 0 is. Negative strides reach below it.
  uint64_t size;
  std::unique_ptr<char[]> allocation;

  char* bytes() const { return allocation.get() + padding; }
};

std::vector<Buffer> buffers;

void read_bytes(void* to, size_t size) {
  if (std::fread(to, 1, size, stdin) != size) {
    std::_Exit(EXIT_SUCCESS);
  }
}

template <typename T = uint64_t>
T read_value() {
  T value;
  read_bytes(&value, sizeof(value));
  return value;
}

std::string read_string() {
  std::string text(read_value(), '\0');
  read_bytes(text.data(), text.size());
  return text;
}

void read_buffer(Buffer& buffer, int poison) {
  buffer = {read_string(), read_value<Role>(), read_value(), read_value(), read_value()};
  if (buffer.size == 0) {
    buffer.padding = 0;
    return;  // MLX binds a null pointer.
  }
  buffer.allocation.reset(new char[buffer.padding + buffer.size]);
  auto address = reinterpret_cast<uintptr_t>(buffer.allocation.get());
  if (buffer.role == Role::output) {
    std::memset(buffer.bytes(), poison, buffer.size);
  } else {
    std::memset(buffer.allocation.get(), poison, buffer.padding);
    read_bytes(buffer.bytes(), buffer.size);
  }
  if (buffer.role == Role::input) {
    races::watch(buffer.name.c_str(), address, buffer.padding, races::Memory::padding);
  } else {
    races::watch(
        buffer.name.c_str(), address, buffer.size,
        buffer.role == Role::output ? races::Memory::output : races::Memory::initialised_output);
  }
}

auto load_kernel(const std::string& path) {
  void* library = dlopen(path.c_str(), RTLD_NOW);
  if (!library) {
    fail("%s", dlerror());
  }
  return reinterpret_cast<decltype(&sim_entry)>(dlsym(library, "sim_entry"));
}

void serve_launch() {
  auto kernel = load_kernel(read_string());
  auto dispatch = read_value<Dispatch>();
  races::begin_launch(read_value());
  buffers.resize(read_value());
  for (Buffer& buffer : buffers) {
    read_buffer(buffer, dispatch.poison);
  }

  itimerval limit = {.it_value = {.tv_sec = kCpuSecondsPerLaunch}};
  setitimer(ITIMER_VIRTUAL, &limit, nullptr);
  run_grid(kernel, dispatch);
  races::check_outputs_written();

  std::fputc(1, stdout);
  for (const Buffer& buffer : buffers) {
    if (buffer.role != Role::input && buffer.size > 0) {
      std::fwrite(buffer.bytes(), 1, buffer.size, stdout);
    }
  }
  std::fflush(stdout);
  buffers.clear();
}

void flush_subnormals() {
  std::fenv_t environment;
  std::fegetenv(&environment);
#if defined(__x86_64__)
  environment.__mxcsr |= 0x8040;  // FTZ and DAZ
#else
  environment.__fpcr |= 1 << 24;  // FZ
#endif
  std::fesetenv(&environment);
}

}  // namespace

unsigned long sim_buffer(int index) {
  return reinterpret_cast<uintptr_t>(buffers[index].bytes()) + buffers[index].origin;
}

void sim_misaligned(unsigned long address, unsigned long alignment) {
  fail("misaligned pointer: cast to a type with alignment %lu, %lu bytes past a boundary",
       alignment, address % alignment);
}

}  // namespace sim

int main() {
  sim::flush_subnormals();
  std::signal(SIGVTALRM, [](int) {
    sim::fail("the kernel did not finish in %d seconds", sim::kCpuSecondsPerLaunch);
  });
  while (true) {
    sim::serve_launch();
  }
}
