"""The simulator's verdict."""


class KernelError(Exception):
    """A kernel, or its launch, would be refused or would misbehave on a GPU."""
