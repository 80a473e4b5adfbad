// Threads that wait to help with a launch. Waking one is several times quicker than starting one.
#pragma once

#include <functional>

namespace mlx_commit {

// Has job(1) to job(count) called on other threads, some time later or never. So the caller must be
// able to do all the work itself, and `job` must be safe to call after it has.
void ask_for_help(int count, const std::function<void(int)>& job);

}  // namespace mlx_commit
