"""Benchmarks. Run each as a module from the checkout: `python -m benchmarks.speed.scaling`."""

import plml_tf  # noqa: F401  It sets variables that TensorFlow reads on import.
