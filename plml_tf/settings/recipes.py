"""Locates and loads the config file that `--config` names."""

import inspect
import runpy
from pathlib import Path

from ml_collections import ConfigDict

from plml_tf.errors import UserError

# A wheel has the recipes inside the package, and a checkout has them beside it.
_WHEEL_DIRECTORY = Path(__file__).parents[1] / "configs"
_CHECKOUT_DIRECTORY = Path(__file__).parents[2] / "configs"


def list_recipes() -> dict[str, Path]:
    """Returns the config file of each built-in recipe, by name."""
    directory = _WHEEL_DIRECTORY if _WHEEL_DIRECTORY.is_dir() else _CHECKOUT_DIRECTORY
    # Bazel adds an __init__.py.
    return {path.stem: path for path in sorted(directory.glob("[!_]*.py"))}


def find_config_file(name: str) -> Path:
    """Returns the path of `name`, which is a built-in recipe or a file."""
    path = list_recipes().get(name, Path(name).expanduser())
    if not path.is_file():
        raise UserError(
            f"--config={name} is neither a file nor a recipe ({', '.join(list_recipes())})."
        )
    return path


def load_config(recipe: str) -> ConfigDict:
    """Runs a config file, and returns the result of its `get_config`.

    Args:
        recipe: A file or a built-in recipe, with any options after a colon: `plml:fc100,quick`.
    """
    name, _, options = recipe.partition(":")
    path = find_config_file(name)
    get_config = runpy.run_path(str(path)).get("get_config") if path.suffix == ".py" else None
    if get_config is None:
        raise UserError(f"--config={name} must be a Python file that defines get_config.")
    if options and not inspect.signature(get_config).parameters:
        raise UserError(f"--config={name} takes nothing after a colon, and was given {options!r}.")
    return get_config(options) if options else get_config()
