"""Triton kernels, imported only where Triton can run them."""
