#include "instruction_sets.h"

#include <stdexcept>

namespace mlx_commit {

// Each ends with a null name. See simd/table.cpp.
namespace avx512 {
extern const Kernel kKernels[];
}
namespace avx2 {
extern const Kernel kKernels[];
}
namespace baseline {
extern const Kernel kKernels[];
}

namespace {

struct Build {
  const char* name;
  const Kernel* kernels;
};

std::vector<Build> runnable_builds() {
  std::vector<Build> builds;
#if MLX_COMMIT_X86_BUILDS
  // Every processor with AVX2 and FMA also has F16C, which older compilers cannot ask about.
  if (__builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma")) {
    if (__builtin_cpu_supports("avx512f") && __builtin_cpu_supports("avx512bw") &&
        __builtin_cpu_supports("avx512dq") && __builtin_cpu_supports("avx512vl")) {
      builds.push_back({"avx512", avx512::kKernels});
    }
    builds.push_back({"avx2", avx2::kKernels});
  }
#endif
#if defined(__aarch64__)
  builds.push_back({"neon", baseline::kKernels});
#elif defined(__x86_64__)
  builds.push_back({"sse2", baseline::kKernels});
#else
  builds.push_back({"generic", baseline::kKernels});
#endif
  return builds;
}

}  // namespace

std::vector<std::string> instruction_sets() {
  std::vector<std::string> names;
  for (const Build& build : runnable_builds()) {
    names.push_back(build.name);
  }
  return names;
}

const Kernel& find_kernel(const std::string& name, const std::string& instruction_set) {
  for (const Build& build : runnable_builds()) {
    for (const Kernel* kernel = build.kernels; kernel->name; ++kernel) {
      if (instruction_set == build.name && name == kernel->name) {
        return *kernel;
      }
    }
  }
  throw std::invalid_argument("No kernel " + name + " runs here with " + instruction_set + ".");
}

}  // namespace mlx_commit
