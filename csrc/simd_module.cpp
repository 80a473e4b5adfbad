// mlx_commit._simd: the kernels, over plain buffers. It does not link MLX, so it loads with any
// version of it.
#include <nanobind/nanobind.h>
#include <nanobind/stl/optional.h>
#include <nanobind/stl/pair.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/vector.h>

#include <deque>
#include <span>

#include "instruction_sets.h"
#include "runtime.h"

namespace nb = nanobind;

namespace mlx_commit {
namespace {

// An object with the buffer protocol, and the index of its Type.
using Typed = std::optional<std::pair<nb::handle, int>>;

class Buffer {
 public:
  Buffer(nb::handle object, int flags) {
    if (PyObject_GetBuffer(object.ptr(), &view_, flags) != 0) {
      throw nb::python_error();
    }
  }
  Buffer(const Buffer&) = delete;
  ~Buffer() { PyBuffer_Release(&view_); }

  void add_to(Operands& operands, Type type) const {
    std::vector<int64_t> strides(view_.strides, view_.strides + view_.ndim);
    for (int64_t& stride : strides) {
      stride /= view_.itemsize;
    }
    operands.add(view_.buf, type, std::span(view_.shape, view_.ndim), strides);
  }

 private:
  Py_buffer view_;
};

void run_now(nb::capsule kernel, nb::bytes settings, int max_threads,
             const std::vector<Typed>& inputs, const std::vector<Typed>& outputs) {
  std::deque<Buffer> held;
  Operands operands;
  const auto add = [&](const std::vector<Typed>& arrays, int flags) {
    for (const Typed& array : arrays) {
      array ? held.emplace_back(array->first, flags).add_to(operands, Type(array->second))
            : operands.add_absent();
    }
  };
  add(inputs, PyBUF_RECORDS_RO);
  add(outputs, PyBUF_RECORDS);
  const Call call{static_cast<const Kernel*>(kernel.data()),
                  {settings.c_str(), settings.size()},
                  max_threads,
                  static_cast<int>(inputs.size())};
  nb::gil_scoped_release release;
  run(call, std::move(operands));
}

}  // namespace
}  // namespace mlx_commit

NB_MODULE(_simd, module) {
  using namespace mlx_commit;
  module.def("instruction_sets", &instruction_sets);
  module.def("find_kernel", [](const std::string& name, const std::string& instruction_set) {
    return nb::capsule(&find_kernel(name, instruction_set));
  });
  module.def("run", &run_now);
}
