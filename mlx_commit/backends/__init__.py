"""The kernels' contract, the backends that implement it, and the choice among them."""
