"""Few-shot classifiers as pure functions of features."""
