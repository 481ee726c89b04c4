"""Builds the command lines that benchmarks run."""

import sys


def format_flags(settings):
    """Returns one --config.NAME=VALUE flag per item of `settings`."""
    return [f"--config.{name}={value}" for name, value in settings.items()]


def build_training_command(recipe, workdir, settings):
    """Returns the argument list that runs `plml_tf.main` in a new process."""
    flags = [f"--config={recipe}", f"--workdir={workdir}", *format_flags(settings)]
    return [sys.executable, "-m", "plml_tf.main", *flags]
