#include "runtime.h"

#include <algorithm>
#include <atomic>
#include <cstring>
#include <memory>
#include <numeric>
#include <thread>

#include "thread_pool.h"

namespace mlx_commit {
namespace {

using Memory = std::unique_ptr<char[]>;

bool is_contiguous(const Tensor& tensor) {
  int64_t expected = 1;
  for (int axis = tensor.ndim - 1; axis >= 0; --axis) {
    if (tensor.shape[axis] != 1 && tensor.strides[axis] != expected) {
      return false;
    }
    expected *= tensor.shape[axis];
  }
  return true;
}

template <int kBytes>
char* gather(const Tensor& tensor, int axis, const char* from, char* to) {
  const int64_t step = tensor.strides[axis] * kBytes;
  const bool is_last = axis == tensor.ndim - 1;
  const int64_t extent = tensor.shape[axis];
  if (is_last && step == kBytes) {
    return std::copy_n(from, extent * kBytes, to);
  }
  for (int64_t i = 0; i < extent; ++i) {
    if (is_last) {
      std::memcpy(to, from + i * step, kBytes);
      to += kBytes;
    } else {
      to = gather<kBytes>(tensor, axis + 1, from + i * step, to);
    }
  }
  return to;
}

Memory contiguous_copy(const Tensor& tensor) {
  const int bytes = kTypeBytes[static_cast<int>(tensor.type)];
  Memory copy(new char[tensor.size * bytes]);
  const auto copier = bytes == 1   ? &gather<1>
                      : bytes == 2 ? &gather<2>
                      : bytes == 4 ? &gather<4>
                                   : &gather<8>;
  copier(tensor, 0, static_cast<const char*>(tensor.data), copy.get());
  return copy;
}

void share_among_threads(const Kernel& kernel, const Task& whole, int threads,
                         int64_t scratch_bytes) {
  // Claiming several small shares each keeps a thread that starts late from holding up the rest.
  const int64_t share = (whole.end - 1) / (threads * kernel.shares) + 1;
  struct Progress {
    std::atomic<int64_t> claimed = 0, finished = 0;
  };
  // A helper that comes late finds nothing to claim, and touches only what this holds by value.
  const auto progress = std::make_shared<Progress>();
  const auto work = [=, run = kernel.run](int thread) {
    Task task = whole;
    while ((task.begin = progress->claimed.fetch_add(share)) < whole.end) {
      task.end = std::min(task.begin + share, whole.end);
      task.scratch = static_cast<char*>(whole.scratch) + thread * scratch_bytes;
      run(task);
      progress->finished += task.end - task.begin;
    }
  };
  ask_for_help(threads - 1, work);
  work(0);
  // At most one share is left to each helper, which is sooner than a sleeper would wake.
  while (progress->finished < whole.end) {
    std::this_thread::yield();
  }
}

}  // namespace

std::vector<Tensor>& Operands::tensors() {
  const int64_t* layout = layouts_.data();
  for (Tensor& tensor : tensors_) {
    tensor.shape = layout;
    tensor.strides = layout + tensor.ndim;
    tensor.size = std::accumulate(tensor.shape, tensor.strides, int64_t{1}, std::multiplies());
    layout += 2 * tensor.ndim;
  }
  return tensors_;
}

void run(const Call& call, Operands operands) {
  const Kernel& kernel = *call.kernel;
  std::vector<Tensor>& tensors = operands.tensors();
  std::vector<Memory> copies;
  for (int i = 0; i < call.input_count; ++i) {
    if (!(kernel.in_place >> i & 1) && !is_contiguous(tensors[i])) {
      tensors[i].data = copies.emplace_back(contiguous_copy(tensors[i])).get();
    }
  }

  const Tensor &first = tensors[0], &across = tensors[kernel.across];
  const Tensor* outputs = &first + call.input_count;
  const int64_t units = kernel.unit == Unit::kElement ? first.size
                        : kernel.unit == Unit::kRow   ? outputs->shape[0]
                                                      : first.size / first.shape[first.ndim - 1];
  const int threads = static_cast<int>(
      std::clamp<int64_t>(std::min(across.size / kernel.grain, units), 1, call.max_threads));
  const int64_t columns = across.data ? across.shape[across.ndim - 1] : 0;
  const int64_t scratch_bytes = (columns / 64 * 64 + 64 + kScratchSlack) * kernel.scratch;
  alignas(64) char small_scratch[16384];
  const bool fits = threads * scratch_bytes <= int64_t{sizeof(small_scratch)};
  char* scratch =
      fits ? small_scratch : copies.emplace_back(new char[threads * scratch_bytes]).get();

  Task whole{&first, outputs, call.record.data(), units, scratch, 0, units};
  for (; whole.phase < kernel.phases; ++whole.phase) {
    if (threads == 1) {
      kernel.run(whole);
    } else {
      share_among_threads(kernel, whole, threads, scratch_bytes);
    }
  }
}

}  // namespace mlx_commit
