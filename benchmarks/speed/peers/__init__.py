"""The PyTorch implementations that `compare_peers` times. They run in a separate environment."""
