#include "fiber.h"

#include <sys/mman.h>

#include "failure.h"

namespace sim {
namespace {

constexpr size_t kStackBytes = 1 << 20;
constexpr size_t kGuardBytes = 1 << 16;

// The frame that sim_switch_context pops, in words, and the place of its return address.
#if defined(__x86_64__)
constexpr int kFrameWords = 8;
constexpr int kReturnWord = 6;
asm(R"(
  .text
  .globl sim_switch_context
sim_switch_context:
  push %rbp; push %rbx; push %r12; push %r13; push %r14; push %r15
  mov %rsp, (%rdi)
  mov %rsi, %rsp
  pop %r15; pop %r14; pop %r13; pop %r12; pop %rbx; pop %rbp
  ret
)");
#elif defined(__aarch64__)
constexpr int kFrameWords = 20;
constexpr int kReturnWord = 11;
asm(R"(
  .text
  .globl sim_switch_context
sim_switch_context:
  sub sp, sp, #160
  stp x19, x20, [sp, #0];   stp x21, x22, [sp, #16];  stp x23, x24, [sp, #32]
  stp x25, x26, [sp, #48];  stp x27, x28, [sp, #64];  stp x29, x30, [sp, #80]
  stp d8, d9, [sp, #96];    stp d10, d11, [sp, #112]; stp d12, d13, [sp, #128]
  stp d14, d15, [sp, #144]
  mov x2, sp
  str x2, [x0]
  mov sp, x1
  ldp x19, x20, [sp, #0];   ldp x21, x22, [sp, #16];  ldp x23, x24, [sp, #32]
  ldp x25, x26, [sp, #48];  ldp x27, x28, [sp, #64];  ldp x29, x30, [sp, #80]
  ldp d8, d9, [sp, #96];    ldp d10, d11, [sp, #112]; ldp d12, d13, [sp, #128]
  ldp d14, d15, [sp, #144]
  add sp, sp, #160
  ret
)");
#endif

}  // namespace

Context make_context(void (*body)()) {
  void* stack =
      mmap(nullptr, kStackBytes, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
  if (stack == MAP_FAILED || mprotect(stack, kGuardBytes, PROT_NONE) != 0) {
    fail("no memory for a thread's stack");
  }
  // Stack tops that are a whole number of pages apart would all share a few cache sets.
  static int created = 0;
  char* top = static_cast<char*>(stack) + kStackBytes - created++ % 64 * 448;
  void** frame = reinterpret_cast<void**>(top) - kFrameWords;
  frame[kReturnWord] = reinterpret_cast<void*>(body);
  return frame;
}

}  // namespace sim
