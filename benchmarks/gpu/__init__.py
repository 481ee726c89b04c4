"""Benchmarks for a GPU machine that has JAX and PyTorch, but no TensorFlow."""
