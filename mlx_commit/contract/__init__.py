"""Every kernel, declared once. The backends, their C++ and GPU structs and the checks follow."""

from . import acceptance, capping, drafts, embedding, gradient, logits, logprobs, policy, sampling
from .schema import Kernel

_MODULES = policy, logits, logprobs, gradient, sampling, embedding, drafts, capping, acceptance
KERNELS: dict[str, Kernel] = {
    kernel.name: kernel
    for module in _MODULES
    for kernel in vars(module).values()
    if isinstance(kernel, Kernel) and kernel.probes
}
