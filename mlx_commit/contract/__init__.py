"""Every kernel, declared once. The backends and their C++ and GPU structs follow from it."""

from . import acceptance, capping, drafts, embedding, logits, logprobs, policy, sampling
from .schema import Kernel

_MODULES = policy, logits, logprobs, sampling, embedding, drafts, capping, acceptance
KERNELS: dict[str, Kernel] = {
    kernel.name: kernel
    for module in _MODULES
    for kernel in vars(module).values()
    if isinstance(kernel, Kernel) and not kernel.is_stage
}
