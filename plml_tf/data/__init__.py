"""Reads, decodes, caches, splits, samples and augments images."""
