// Cooperative threads. swapcontext makes a system call per switch, which would dominate a launch.
#pragma once

namespace sim {

// A suspended stack, with its callee-saved registers on top.
using Context = void*;

// A context on a new stack that starts in `body`, which must not return.
Context make_context(void (*body)());

extern "C" void sim_switch_context(Context* from, Context to);

}  // namespace sim
