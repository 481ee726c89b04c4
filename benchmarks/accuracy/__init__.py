"""Accuracy measurements on real data."""
