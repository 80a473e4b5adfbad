import mlx.core as mx


class CpuBackend:
    device = mx.cpu

    def unavailable(self):
        return "it is not built."
