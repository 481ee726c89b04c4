"""Selects images to label, and checks existing labels."""
