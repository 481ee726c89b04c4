"""The training loop, which is independent of any particular method."""
