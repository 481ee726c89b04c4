"""Trains a few-shot classifier, evaluates it and exports it as a SavedModel.

  python -m plml_tf.main --config=demo --workdir=runs/demo
  python -m plml_tf.main --config=plml:cifar_fs,quick --config.data.path=DIR --workdir=runs/a
  python -m plml_tf.main --config=own_images --config.data.path=DIR --workdir=runs/b

Any setting can be given as --config.NAME=VALUE; --help lists them.
Running the same command again resumes the run.
"""

import logging
import sys
from pathlib import Path

from absl import flags
from ml_collections import ConfigDict

from plml_tf.errors import UserError
from plml_tf.settings import command_line
from plml_tf.settings.defaults import default_config
from plml_tf.settings.recipes import list_recipes, load_config
from plml_tf.settings.reference import format_settings_help
from plml_tf.settings.validation import validate_config


def main(argv: list[str]) -> int:
    """Runs the command line `argv`, and returns the exit status."""
    interrupt_message = "Stopped. The same command resumes from the last checkpoint."
    return command_line.run_command(lambda: _run_command(argv), interrupt_message)


def _run_command(argv: list[str]) -> None:
    flag_values = flags.FlagValues()
    recipes = ", ".join(list_recipes())
    flags.DEFINE_string(
        "config", None, f"A file or a recipe ({recipes}), then :OPTIONS.", flag_values
    )
    flags.DEFINE_string("workdir", None, "The directory for the run's outputs.", flag_values)
    flags.DEFINE_boolean("overwrite", False, "Replace outputs that you have edited.", flag_values)
    flags.DEFINE_boolean("help", False, "Show this help.", flag_values, short_name="h")
    unparsed_arguments = flag_values(argv, known_only=True)
    config = load_config(flag_values.config) if flag_values.config else None
    if flag_values.help:
        print(_format_help(flag_values, config))
        return
    if config is not None:
        command_line.apply_overrides(config, unparsed_arguments)
    if config is None or not flag_values.workdir:
        raise UserError("--config and --workdir are both required. See --help.")
    validate_config(config)

    with command_line.suppress_native_logs():
        from plml_tf import experiment  # Deferred, because TensorFlow takes seconds to load.
        from plml_tf.distribute.cluster import is_chief
        from plml_tf.report.result_tables import format_results

    workdir = Path(flag_values.workdir).expanduser()
    results = experiment.run(config, workdir, overwrite=flag_values.overwrite)
    if not is_chief(config.distribute):
        return
    print(format_results(results))
    logging.getLogger("plml_tf").info(
        "The SavedModel is in %s, and the report is %s.",
        workdir / "export",
        workdir / "report.html",
    )


def _format_help(flag_values: flags.FlagValues, config: ConfigDict | None) -> str:
    flag_names = ("config", "workdir", "overwrite")
    lines = [__doc__, *(f"  --{name:11}{flag_values[name].help}" for name in flag_names)]
    settings_help = format_settings_help(default_config() if config is None else config)
    return "\n".join([*lines, "", settings_help])


if __name__ == "__main__":
    sys.exit(main(sys.argv))
