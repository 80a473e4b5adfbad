// The builds of the kernels that this processor can run.
#pragma once

#include <string>
#include <vector>

#include "kernel.h"

namespace mlx_commit {

// Widest first.
std::vector<std::string> instruction_sets();

// Throws std::invalid_argument for an unknown kernel, or an instruction set that cannot run.
const Kernel& find_kernel(const std::string& name, const std::string& instruction_set);

}  // namespace mlx_commit
