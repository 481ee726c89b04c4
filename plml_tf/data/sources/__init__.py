"""Readers for directories, label tables, archives and tensorflow-datasets."""
