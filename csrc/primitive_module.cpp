// mlx_commit._primitive: any kernel of _simd as a lazy MLX primitive. libmlx has no stable ABI, so
// backends/native.py loads this only under the MLX version that it was built for.
#include <nanobind/nanobind.h>
#include <nanobind/stl/optional.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/variant.h>
#include <nanobind/stl/vector.h>

#include "mlx/allocator.h"
#include "mlx/backend/cpu/encoder.h"
#include "mlx/primitives.h"
#include "mlx/utils.h"
#include "runtime.h"

namespace mx = mlx::core;
namespace nb = nanobind;

namespace mlx_commit {
namespace {

using Arrays = std::vector<mx::array>;
using OptionalArrays = std::vector<std::optional<mx::array>>;
using Shapes = std::vector<std::vector<int32_t>>;

// The Python class with the transform rules. It is never released: a primitive that held a Python
// object would need the GIL to be destroyed.
nb::handle rules_class;

Type type_of(mx::Dtype dtype) {
  constexpr mx::Dtype kDtypes[] = {mx::bool_,    mx::uint8,   mx::uint16, mx::uint32, mx::uint64,
                                   mx::int8,     mx::int16,   mx::int32,  mx::int64,  mx::float16,
                                   mx::bfloat16, mx::float32, mx::float64};
  const auto found = std::find(std::begin(kDtypes), std::end(kDtypes), dtype);
  if (found == std::end(kDtypes)) {
    throw std::invalid_argument("[mlx_commit] Arrays must be real, not complex.");
  }
  return Type(found - kDtypes);
}

Operand operand(const mx::array& array) {
  return {const_cast<void*>(array.data<void>()),
          type_of(array.dtype()),
          {array.shape().begin(), array.shape().end()},
          {array.strides().begin(), array.strides().end()}};
}

std::vector<mx::Shape> to_mlx(const Shapes& shapes) {
  std::vector<mx::Shape> result;
  result.reserve(shapes.size());
  for (const auto& shape : shapes) {
    result.emplace_back(shape.begin(), shape.end());
  }
  return result;
}

class FusedKernel : public mx::Primitive {
 public:
  FusedKernel(mx::Stream stream, const Kernel* kernel, std::string settings, int max_threads,
              std::vector<int> slots, int slot_count)
      : Primitive(stream),
        kernel_(kernel),
        settings_(std::move(settings)),
        max_threads_(max_threads),
        slots_(std::move(slots)),
        slot_count_(slot_count) {}

  const char* name() const override { return kernel_->name; }

  void eval_cpu(const Arrays& inputs, Arrays& outputs) override {
    Launch launch{kernel_, settings_, max_threads_, std::vector<Operand>(slot_count_), {}};
    for (size_t i = 0; i < inputs.size(); ++i) {
      launch.inputs[slots_[i]] = operand(inputs[i]);
    }
    launch.outputs.reserve(outputs.size());
    for (mx::array& output : outputs) {
      output.set_data(mx::allocator::malloc(output.nbytes()));
      launch.outputs.push_back(operand(output));
    }
    mx::cpu::get_command_encoder(stream()).dispatch([launch = std::move(launch)] { run(launch); });
  }

  void eval_gpu(const Arrays&, Arrays&) override {
    throw std::runtime_error("[mlx_commit] The cpu backend cannot run on a GPU stream.");
  }

  std::pair<Arrays, std::vector<int>> vmap(const Arrays& inputs,
                                           const std::vector<int>& axes) override {
    std::vector<std::optional<int>> mapped(slot_count_);
    for (size_t i = 0; i < axes.size(); ++i) {
      if (axes[i] >= 0) {
        mapped[slots_[i]] = axes[i];
      }
    }
    Arrays outputs = apply_rule<Arrays>("vmap", inputs, mapped);
    return {outputs, std::vector<int>(outputs.size(), 0)};
  }

  Arrays vjp(const Arrays& primals, const Arrays& cotangents, const std::vector<int>& argnums,
             const Arrays& outputs) override {
    const auto all = apply_rule<OptionalArrays>("vjp", primals, outputs, cotangents);
    Arrays wanted;
    for (int argnum : argnums) {
      wanted.push_back(all[slots_[argnum]].value());
    }
    return wanted;
  }

  Arrays jvp(const Arrays& primals, const Arrays& tangents,
             const std::vector<int>& argnums) override {
    OptionalArrays given(slot_count_);
    for (size_t i = 0; i < argnums.size(); ++i) {
      given[slots_[argnums[i]]] = tangents[i];
    }
    return apply_rule<Arrays>("jvp", primals, given);
  }

  std::vector<mx::Shape> output_shapes(const Arrays& inputs) override {
    return to_mlx(apply_rule<Shapes>("output_shapes", inputs));
  }

 private:
  template <typename Result, typename... Arguments>
  Result apply_rule(const char* rule, const Arrays& inputs, const Arguments&... arguments) {
    OptionalArrays in_slots(slot_count_);
    for (size_t i = 0; i < inputs.size(); ++i) {
      in_slots[slots_[i]] = inputs[i];
    }
    nb::gil_scoped_acquire gil;
    const nb::object rules = rules_class(name(), nb::bytes(settings_.data(), settings_.size()),
                                         nb::cast(stream(), nb::rv_policy::copy));
    return nb::cast<Result>(rules.attr(rule)(std::move(in_slots), Arguments(arguments)...));
  }

  const Kernel* kernel_;
  std::string settings_;
  int max_threads_;
  std::vector<int> slots_;  // where each input stands among the kernel's, some of which are absent
  int slot_count_;
};

Arrays launch(nb::capsule kernel, nb::bytes settings, int max_threads, OptionalArrays inputs,
              const Shapes& shapes, const std::vector<mx::Dtype>& dtypes,
              mx::StreamOrDevice stream) {
  Arrays present;
  std::vector<int> slots;
  const int slot_count = static_cast<int>(inputs.size());
  for (int slot = 0; slot < slot_count; ++slot) {
    if (inputs[slot]) {
      type_of(inputs[slot]->dtype());  // Refuse now what could not be evaluated later.
      present.push_back(std::move(*inputs[slot]));
      slots.push_back(slot);
    }
  }
  const auto primitive = std::make_shared<FusedKernel>(
      mx::to_stream(stream), static_cast<const Kernel*>(kernel.data()),
      std::string(settings.c_str(), settings.size()), max_threads, std::move(slots), slot_count);
  return mx::array::make_arrays(to_mlx(shapes), dtypes, primitive, present);
}

}  // namespace
}  // namespace mlx_commit

NB_MODULE(_primitive, module) {
  using namespace mlx_commit;
  module.def("launch", &launch);
  module.def("set_rules", [](nb::object rules) { rules_class = rules.release(); });
  // False if this module's nanobind does not share MLX's type registry.
  module.def("knows_mlx_arrays", [] { return nb::type<mx::array>().is_valid(); });
}
