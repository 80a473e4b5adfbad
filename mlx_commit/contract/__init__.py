"""Every kernel, declared once. The backends, their C++ and GPU structs and the checks follow."""

from . import acceptance, capping, drafts, embedding, logits, logprobs, policy, sampling
from .schema import Kernel

KERNELS: dict[str, Kernel] = {
    kernel.name: kernel
    for module in (policy, logits, logprobs, sampling, embedding, drafts, capping, acceptance)
    for kernel in vars(module).values()
    if isinstance(kernel, Kernel) and kernel.probes
}
