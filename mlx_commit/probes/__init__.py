"""The small calls on which each fused kernel must agree with the fallback.

Importing this builds their values, so it waits until the first kernel is checked.
"""

from . import drafts, embedding, logits, logprobs, policy
from .schema import KernelCheck

CHECKS: dict[str, KernelCheck] = {
    check.kernel.name: check
    for module in (drafts, embedding, logits, logprobs, policy)
    for check in module.CHECKS
}
