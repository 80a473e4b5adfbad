#include "runtime.h"

#include <algorithm>
#include <atomic>
#include <cstring>
#include <memory>
#include <system_error>
#include <thread>

namespace mlx_commit {
namespace {

using Memory = std::unique_ptr<char[]>;

// Claiming several small shares each keeps a thread that starts late from holding up the rest.
constexpr int kSharesPerThread = 16;

Tensor view(const Operand& operand) {
  int64_t size = 1;
  for (int32_t extent : operand.shape) {
    size *= extent;
  }
  const int ndim = static_cast<int>(operand.shape.size());
  return {operand.data, operand.type, ndim, operand.shape.data(), operand.strides.data(), size};
}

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
  for (int64_t i = 0, extent = tensor.shape[axis]; i < extent; ++i) {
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
  const int64_t share = std::max<int64_t>(1, whole.end / (threads * kSharesPerThread));
  std::atomic<int64_t> next = 0;
  const auto work = [&](int thread) {
    Task task = whole;
    task.scratch = static_cast<char*>(whole.scratch) + thread * scratch_bytes;
    while ((task.begin = next.fetch_add(share)) < whole.end) {
      task.end = std::min(task.begin + share, whole.end);
      kernel.run(task);
    }
  };

  std::vector<std::thread> helpers;
  helpers.reserve(threads);
  try {
    for (int thread = 1; thread < threads; ++thread) {
      helpers.emplace_back(work, thread);
    }
  } catch (const std::system_error&) {
    // Out of threads: those that did start take the remaining shares.
  }
  work(0);
  for (std::thread& helper : helpers) {
    helper.join();
  }
}

}  // namespace

void run(const Launch& launch) {
  const Kernel& kernel = *launch.kernel;
  std::vector<Tensor> tensors;
  std::vector<Memory> copies;
  tensors.reserve(launch.inputs.size() + launch.outputs.size());
  for (const Operand& input : launch.inputs) {
    const bool in_place = tensors.empty() && kernel.split == Split::kPositions;
    Tensor& tensor = tensors.emplace_back(view(input));
    if (!in_place && !is_contiguous(tensor)) {
      tensor.data = copies.emplace_back(contiguous_copy(tensor)).get();
    }
  }
  for (const Operand& output : launch.outputs) {
    tensors.push_back(view(output));
  }

  const Tensor& first = tensors[0];
  const int64_t columns = first.shape[first.ndim - 1];
  const int64_t count = kernel.split == Split::kElements ? first.size
                        : kernel.split == Split::kRows   ? first.shape[0]
                                                         : first.size / columns;
  const int threads = static_cast<int>(std::clamp<int64_t>(
      std::min(first.size / kernel.elements_per_thread, count), 1, launch.max_threads));
  const int64_t scratch_bytes =
      (columns / 64 * 64 + 64 + kScratchSlack) * kernel.scratch_bytes_per_column;
  const Memory scratch(scratch_bytes ? new char[threads * scratch_bytes] : nullptr);

  const Task whole{&first, &first + launch.inputs.size(), launch.settings.data(), scratch.get(), 0,
                   count};
  if (threads == 1) {
    kernel.run(whole);
  } else {
    share_among_threads(kernel, whole, threads, scratch_bytes);
  }
}

}  // namespace mlx_commit
