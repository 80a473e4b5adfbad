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
std::vector<Operand> read_operands(std::deque<std::vector<char>>& memory, bool with_contents) {
  std::vector<Operand> operands(read_number());
  for (Operand& operand : operands) {
    const int ndim = read_number();
    if (ndim == 0) {
      continue;
    }
    operand.type = Type(read_number());
    for (int axis = 0; axis < ndim; ++axis) {
      operand.shape.push_back(read_number());
    }
    operand.strides.resize(ndim);
    int64_t size = 1;
    for (int axis = ndim - 1; axis >= 0; size *= operand.shape[axis--]) {
      operand.strides[axis] = size;
    }
    auto& bytes = memory.emplace_back(size * kTypeBytes[static_cast<int>(operand.type)], 0x5a);
    operand.data = bytes.data();
    read_exactly(bytes.data(), with_contents ? bytes.size() : 0);
  }
  return operands;
}

}  // namespace

int main() {
  const std::string instruction_set = instruction_sets().front();
  std::printf("%s\n", instruction_set.c_str());
  while (std::fflush(stdout) == 0) {
    std::deque<std::vector<char>> inputs, outputs;
    const Kernel& kernel = find_kernel(read_text(), instruction_set);
    run({&kernel, read_text(), 3, read_operands(inputs, true), read_operands(outputs, false)});
    for (const auto& bytes : outputs) {
      std::fwrite(bytes.data(), 1, bytes.size(), stdout);
    }
  }
}
