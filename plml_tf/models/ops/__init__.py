"""CPU and second-order kernels that the layers use."""
