// A lazy MLX primitive that hands its evaluated buffers to a Python function.
#include <nanobind/nanobind.h>
#include <nanobind/stl/variant.h>
#include <nanobind/stl/vector.h>

#include "mlx/allocator.h"
#include "mlx/primitives.h"
#include "mlx/utils.h"

namespace mx = mlx::core;
namespace nb = nanobind;

namespace {

// Like MLX's primitive of the same name, it has no vmap, vjp or shapeless rule.
class CustomKernel : public mx::Primitive {
 public:
  CustomKernel(mx::Stream stream, nb::object run) : Primitive(stream), run_(run.release()) {}

  ~CustomKernel() override {
    // MLX's compile cache can outlive the interpreter.
    if (Py_IsInitialized()) {
      nb::gil_scoped_acquire gil;
      run_.dec_ref();
    }
  }

  const char* name() const override { return "CustomKernel"; }

  // Runs on the thread that called eval, not on the stream's, so that an exception reaches it.
  void eval_cpu(const std::vector<mx::array>& inputs, std::vector<mx::array>& outputs) override {
    mx::synchronize(stream());
    nb::gil_scoped_acquire gil;
    nb::list layouts;
    for (const mx::array& input : inputs) {
      std::vector<int64_t> strides(input.strides().begin(), input.strides().end());
      layouts.append(nb::make_tuple(address(input), input.offset(), strides,
                                    static_cast<bool>(input.flags().row_contiguous)));
    }
    nb::list addresses;
    for (mx::array& output : outputs) {
      output.set_data(mx::allocator::malloc(output.nbytes()));
      addresses.append(address(output));
    }
    run_(layouts, addresses);
  }

  void eval_gpu(const std::vector<mx::array>&, std::vector<mx::array>&) override {
    throw std::runtime_error("The simulator runs on CPU streams only.");
  }

 private:
  static uintptr_t address(const mx::array& array) {
    return array.size() == 0 ? 0 : reinterpret_cast<uintptr_t>(array.data<char>());
  }

  nb::handle run_;
};

std::vector<mx::array> defer(nb::object run, const std::vector<mx::array>& inputs,
                             const std::vector<std::vector<int>>& shapes,
                             const std::vector<mx::Dtype>& dtypes, mx::StreamOrDevice where) {
  mx::Stream stream = mx::to_stream(where, mx::Device::cpu);
  std::vector<mx::Shape> output_shapes;
  for (const auto& shape : shapes) {
    output_shapes.emplace_back(shape.begin(), shape.end());
  }
  return mx::array::make_arrays(std::move(output_shapes), dtypes,
                                std::make_shared<CustomKernel>(stream, std::move(run)), inputs);
}

}  // namespace

NB_MODULE(metal_sim_primitive, module) {
  module.def("defer", defer, nb::arg(), nb::arg(), nb::arg(), nb::arg(), nb::arg().none());
}
