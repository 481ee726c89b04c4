"""The table of settings, its validation, recipes and flags. Nothing here imports TensorFlow."""
