"""Builds of the SIMD kernels that the installed module cannot run, served by a child process."""
