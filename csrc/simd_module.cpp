// mlx_commit._simd: the kernels, over plain buffers. It does not link MLX, so it loads with any
// version of it.
#include <nanobind/nanobind.h>
#include <nanobind/stl/optional.h>
#include <nanobind/stl/pair.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/vector.h>

#include <deque>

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

  Operand operand(Type type) const {
    Operand result{view_.buf, type, {view_.shape, view_.shape + view_.ndim}, {}};
    for (int axis = 0; axis < view_.ndim; ++axis) {
      result.strides.push_back(view_.strides[axis] / view_.itemsize);
    }
    return result;
  }

 private:
  Py_buffer view_;
};

void run_now(nb::capsule kernel, nb::bytes settings, int max_threads,
             const std::vector<Typed>& inputs, const std::vector<Typed>& outputs) {
  std::deque<Buffer> held;
  const auto operands = [&](const std::vector<Typed>& arrays, int flags) {
    std::vector<Operand> result;
    for (const Typed& array : arrays) {
      result.push_back(array ? held.emplace_back(array->first, flags).operand(Type(array->second))
                             : Operand{});
    }
    return result;
  };
  const Launch launch{static_cast<const Kernel*>(kernel.data()),
                      {settings.c_str(), settings.size()},
                      max_threads,
                      operands(inputs, PyBUF_RECORDS_RO),
                      operands(outputs, PyBUF_RECORDS)};
  nb::gil_scoped_release release;
  run(launch);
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
