// mlx_commit._primitive: any kernel of _simd as a lazy MLX primitive. libmlx has no stable ABI, so
// backends/native.py loads this only under the MLX version that it was built for.
#include <nanobind/nanobind.h>
#include <nanobind/stl/optional.h>
#include <nanobind/stl/pair.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/variant.h>
#include <nanobind/stl/vector.h>
#include <sys/mman.h>

#include "forms.h"
#include "mlx/allocator.h"
#include "mlx/backend/cpu/encoder.h"
#include "mlx/primitives.h"
#include "mlx/utils.h"
#include "runtime.h"

namespace mlx_commit {
namespace {

using Arrays = std::vector<mx::array>;
using OptionalArrays = std::vector<std::optional<mx::array>>;
using Shapes = std::vector<std::vector<int32_t>>;

// The Python class with the transform rules. It is never released: a primitive that held a Python
// object would need the GIL to be destroyed.
nb::handle rules_class;

void add(Operands& operands, const mx::array& array) {
  operands.add(array.data<void>(), type_of(array.dtype()), array.shape(), array.strides());
}

std::vector<mx::Shape> to_mlx(const Shapes& shapes) {
  std::vector<mx::Shape> result;
  result.reserve(shapes.size());
  for (const auto& shape : shapes) {
    result.emplace_back(shape.begin(), shape.end());
  }
  return result;
}

// MLX keeps no large buffer for reuse, and faulting one in by small pages takes longer than any
// kernel does to fill it. This is only advice, so a refusal changes nothing.
void ask_for_huge_pages([[maybe_unused]] mx::array& x) {
#ifdef MADV_HUGEPAGE
  constexpr uintptr_t kHugePage = 2 << 20;
  const uintptr_t data = reinterpret_cast<uintptr_t>(x.data<void>());
  const uintptr_t first = (data + kHugePage - 1) / kHugePage * kHugePage;
  if (x.nbytes() >= 8 * kHugePage) {
    madvise(reinterpret_cast<void*>(first), (data + x.nbytes() - first) / kHugePage * kHugePage,
            MADV_HUGEPAGE);
  }
#endif
}

// Small outputs share one buffer, as those of mx.split do: MLX spends longer on keeping track of a
// buffer than a kernel does on filling it. Large ones are freed one by one.
void allocate(Arrays& outputs) {
  constexpr size_t kMostSharedBytes = 8192, kAlignment = 64;
  const auto padded_bytes = [](const mx::array& x) {
    return (x.nbytes() + kAlignment - 1) / kAlignment * kAlignment;
  };
  size_t total = 0;
  for (const mx::array& output : outputs) {
    total += padded_bytes(output);
  }
  if (outputs.size() == 1 || total > kMostSharedBytes) {
    for (mx::array& output : outputs) {
      output.set_data(mx::allocator::malloc(output.nbytes()));
      ask_for_huge_pages(output);
    }
    return;
  }
  outputs[0].set_data(mx::allocator::malloc(total));
  for (size_t i = 1, offset = 0; i < outputs.size(); ++i) {
    mx::array& output = outputs[i];
    offset += padded_bytes(outputs[i - 1]);
    const bool is_vector = std::count(output.shape().begin(), output.shape().end(), 1) + 1 >=
                           std::ssize(output.shape());
    const mx::array::Flags flags{
        .contiguous = true, .row_contiguous = true, .col_contiguous = is_vector};
    output.copy_shared_buffer(outputs[0], output.strides(), flags, output.size(),
                              offset / output.itemsize());
  }
}

constexpr size_t kMostInlineElements = 4096;

struct SlottedCall : Call {
  std::vector<int> slots;  // where each of the primitive's inputs stands among the kernel's
};

class FusedKernel : public mx::Primitive {
 public:
  FusedKernel(mx::Stream stream, std::shared_ptr<const SlottedCall> call)
      : Primitive(stream), call_(std::move(call)) {}

  const char* name() const override { return call_->kernel->name; }

  void eval_cpu(const Arrays& inputs, Arrays& outputs) override {
    Operands operands;
    size_t next = 0;
    for (int slot = 0; slot < call_->input_count; ++slot) {
      const bool present = next < inputs.size() && call_->slots[next] == slot;
      present ? add(operands, inputs[next++]) : operands.add_absent();
    }
    const mx::array& first = inputs[0];
    if (call_->kernel->overwrites && first.is_donatable() && first.flags().row_contiguous &&
        first.dtype() == outputs[0].dtype() && first.shape() == outputs[0].shape()) {
      outputs[0].copy_shared_buffer(first);
    } else {
      allocate(outputs);
    }
    for (const mx::array& output : outputs) {
      add(operands, output);
    }
    // Handing work to the stream's thread takes longer than a small kernel does.
    const auto is_ready = [](const mx::array& x) {
      return x.status() == mx::array::Status::available;
    };
    if (inputs[0].size() <= kMostInlineElements &&
        std::all_of(inputs.begin(), inputs.end(), is_ready)) {
      run(*call_, std::move(operands));
      return;
    }
    mx::cpu::get_command_encoder(stream()).dispatch(
        [call = call_, operands = std::move(operands)]() mutable {
          run(*call, std::move(operands));
        });
  }

  void eval_gpu(const Arrays&, Arrays&) override {
    throw std::runtime_error("[mlx_commit] The cpu backend cannot run on a GPU stream.");
  }

  std::pair<Arrays, std::vector<int>> vmap(const Arrays& inputs,
                                           const std::vector<int>& axes) override {
    std::vector<std::optional<int>> mapped(call_->input_count);
    for (size_t i = 0; i < axes.size(); ++i) {
      if (axes[i] >= 0) {
        mapped[call_->slots[i]] = axes[i];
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
      wanted.push_back(all[call_->slots[argnum]].value());
    }
    return wanted;
  }

  Arrays jvp(const Arrays& primals, const Arrays& tangents,
             const std::vector<int>& argnums) override {
    OptionalArrays given(call_->input_count);
    for (size_t i = 0; i < argnums.size(); ++i) {
      given[call_->slots[argnums[i]]] = tangents[i];
    }
    return apply_rule<Arrays>("jvp", primals, given);
  }

  std::vector<mx::Shape> output_shapes(const Arrays& inputs) override {
    return to_mlx(apply_rule<Shapes>("output_shapes", inputs));
  }

 private:
  template <typename Result, typename... Arguments>
  Result apply_rule(const char* rule, const Arrays& inputs, const Arguments&... arguments) {
    OptionalArrays in_slots(call_->input_count);
    for (size_t i = 0; i < inputs.size(); ++i) {
      in_slots[call_->slots[i]] = inputs[i];
    }
    nb::gil_scoped_acquire gil;
    const nb::object rules =
        rules_class(name(), nb::bytes(call_->record.data(), call_->record.size()),
                    nb::cast(stream(), nb::rv_policy::copy), std::move(in_slots));
    return nb::cast<Result>(rules.attr(rule)(Arguments(arguments)...));
  }

  std::shared_ptr<const SlottedCall> call_;
};

// See after_queued_work in backends/cpu.py.
class AfterQueuedWork : public mx::UnaryPrimitive {
 public:
  using UnaryPrimitive::UnaryPrimitive;

  static mx::array of(const mx::array& x, mx::Stream stream) {
    return mx::array(x.shape(), x.dtype(), std::make_shared<AfterQueuedWork>(stream), {x});
  }

  const char* name() const override { return "AfterQueuedWork"; }

  void eval_cpu(const Arrays& inputs, mx::array& output) override {
    mx::synchronize(stream());
    output.copy_shared_buffer(inputs[0]);
  }

  void eval_gpu(const Arrays&, mx::array&) override {
    throw std::runtime_error("[mlx_commit] The cpu backend cannot run on a GPU stream.");
  }

  std::pair<Arrays, std::vector<int>> vmap(const Arrays& inputs,
                                           const std::vector<int>& axes) override {
    return {{of(inputs[0], stream())}, axes};
  }

  std::vector<mx::Shape> output_shapes(const Arrays& inputs) override {
    return {inputs[0].shape()};
  }
};

// A launch with all but its arrays settled, for any operands of one signature.
class Plan {
 public:
  using Layout = std::vector<std::pair<std::vector<int32_t>, mx::Dtype>>;

  Plan(nb::capsule kernel, nb::bytes record, int max_threads, const std::vector<bool>& present,
       const Layout& layout, nb::type_object results)
      : results_(std::move(results)) {
    std::vector<int> slots;
    const int slot_count = static_cast<int>(present.size());
    for (int slot = 0; slot < slot_count; ++slot) {
      if (present[slot]) {
        slots.push_back(slot);
      }
    }
    for (const auto& [shape, dtype] : layout) {
      shapes_.emplace_back(shape.begin(), shape.end());
      dtypes_.push_back(dtype);
    }
    const Call call{static_cast<const Kernel*>(kernel.data()),
                    {record.c_str(), record.size()},
                    max_threads,
                    slot_count};
    call_ = std::make_shared<SlottedCall>(SlottedCall{call, slots});
  }

  // Returns the kernel's named tuple. None is the calling thread's CPU stream.
  nb::object launch(nb::tuple operands, mx::StreamOrDevice stream) const {
    Arrays present;
    present.reserve(call_->slots.size());
    for (int slot : call_->slots) {
      present.push_back(as_array(operands[slot]));
      present.back().is_available();  // Updates the status that eval_cpu reads.
    }
    const auto primitive =
        std::make_shared<FusedKernel>(mx::to_stream(stream, mx::Device::cpu), call_);
    return new_tuple_(results_, mx::array::make_arrays(shapes_, dtypes_, primitive, present));
  }

 private:
  nb::type_object results_;
  // A named tuple's own constructor is written in Python, and only calls this.
  nb::object new_tuple_ = nb::builtins()["tuple"].attr("__new__");
  std::shared_ptr<const SlottedCall> call_;
  std::vector<mx::Shape> shapes_;
  std::vector<mx::Dtype> dtypes_;
};

}  // namespace
}  // namespace mlx_commit

NB_MODULE(_primitive, module) {
  using namespace mlx_commit;
  nb::class_<Plan>(module, "Plan")
      .def(nb::init<nb::capsule, nb::bytes, int, const std::vector<bool>&, const Plan::Layout&,
                    nb::type_object>())
      .def("__call__", &Plan::launch, nb::arg("operands"), nb::arg("stream").none());
  module.def("signature", &signature);
  module.def("is_ordinary", &is_ordinary);
  module.def("is_traced", [](const mx::array& x) { return x.is_tracer(); });
  module.def("after_queued_work", [](const mx::array& x) {
    return AfterQueuedWork::of(x, mx::default_stream(mx::Device::cpu));
  });
  module.def("set_rules", [](nb::object rules) { rules_class = rules.release(); });
  // False if this module's nanobind does not share MLX's type registry.
  module.def("knows_mlx_arrays", [] { return nb::type<mx::array>().is_valid(); });
}
