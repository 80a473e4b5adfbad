// Runs the launches that arrive on standard input, and writes their outputs to standard output.
// Every array gets an allocation of its exact size, so that a sanitizer sees any overrun.
#include <cstdio>
#include <cstdlib>
#include <deque>

#include "instruction_sets.h"
#include "runtime.h"

using namespace mlx_commit;

namespace {

void read_exactly(void* to, size_t bytes) {
  if (bytes && std::fread(to, 1, bytes, stdin) != bytes) {
    std::exit(0);
  }
}

int64_t read_number() {
  int64_t number;
  read_exactly(&number, sizeof(number));
  return number;
}

std::string read_text() {
  std::string text(read_number(), '\0');
  read_exactly(text.data(), text.size());
  return text;
}

// Each is its rank, 0 if absent; then its type, its shape and, for an input, its contents.
int read_operands(Operands& operands, std::deque<std::vector<char>>& memory, bool with_contents) {
  const int count = read_number();
  for (int i = 0; i < count; ++i) {
    std::vector<int64_t> shape(read_number()), strides(shape.size());
    if (shape.empty()) {
      operands.add_absent();
      continue;
    }
    const int type = read_number();
    read_exactly(shape.data(), shape.size() * sizeof(int64_t));
    int64_t size = 1;
    for (int axis = shape.size() - 1; axis >= 0; size *= shape[axis--]) {
      strides[axis] = size;
    }
    auto& bytes = memory.emplace_back(size * kTypeBytes[type], 0x5a);
    read_exactly(bytes.data(), with_contents ? bytes.size() : 0);
    operands.add(bytes.data(), Type(type), shape, strides);
  }
  return count;
}

}  // namespace

int main() {
  const std::string instruction_set = instruction_sets().front();
  std::printf("%s\n", instruction_set.c_str());
  while (std::fflush(stdout) == 0) {
    std::deque<std::vector<char>> inputs, outputs;
    const Kernel& kernel = find_kernel(read_text(), instruction_set);
    Operands operands;
    const Call call{&kernel, read_text(), 3, read_operands(operands, inputs, true)};
    read_operands(operands, outputs, false);
    run(call, std::move(operands));
    for (const auto& bytes : outputs) {
      std::fwrite(bytes.data(), 1, bytes.size(), stdout);
    }
  }
}
