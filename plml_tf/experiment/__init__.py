"""Runs a config from its images to its results, report and export."""

from plml_tf.experiment.pipeline import run

__all__ = ["run"]
