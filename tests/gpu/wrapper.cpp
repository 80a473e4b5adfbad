// Prints the source that MLX's CUDA build makes of a custom kernel. Nothing is allocated or run.
//
// Usage: wrapper NAME HEADER SOURCE [in|out ARRAY TYPE]..., where TYPE is as in "bfloat16".
#include <iostream>
#include <map>

#include "mlx/fast.h"
#include "mlx/fast_primitives.h"

using namespace mlx::core;

int main(int count, char** words) {
  const std::map<std::string, Dtype> types = {
      {"bool", bool_},    {"uint8", uint8},     {"uint16", uint16},     {"uint32", uint32},
      {"uint64", uint64}, {"int8", int8},       {"int16", int16},       {"int32", int32},
      {"int64", int64},   {"float16", float16}, {"bfloat16", bfloat16}, {"float32", float32}};
  const Shape shape = {1, 1, 8};
  std::vector<std::string> input_names, output_names;
  std::vector<array> inputs;
  std::vector<Dtype> output_types;
  for (int i = 4; i < count; i += 3) {
    const Dtype type = types.at(words[i + 2]);
    if (std::string(words[i]) == "in") {
      input_names.push_back(words[i + 1]);
      inputs.push_back(array(shape, type, nullptr, {}));
    } else {
      output_names.push_back(words[i + 1]);
      output_types.push_back(type);
    }
  }
  const auto kernel = fast::cuda_kernel(words[1], input_names, output_names, words[3], words[2]);
  const auto outputs = kernel(inputs, std::vector(output_types.size(), shape), output_types,
                              {1, 1, 1}, {1, 1, 1}, {}, {}, false, Stream(0, Device::gpu));
  std::cout << std::get<1>(static_cast<fast::CustomKernel&>(outputs[0].primitive()).state());
}
