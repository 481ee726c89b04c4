"""Flag parsing, logging and error handling that the entry points share."""

import contextlib
import logging
import os
import signal
import sys
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from absl import flags
from ml_collections import ConfigDict, config_flags

from plml_tf.errors import UserError, format_suggestion
from plml_tf.settings.defaults import flatten_dict

_STDERR_DESCRIPTOR = 2


def run_command(command: Callable[[], None], interrupt_message: str = "Stopped.") -> int:
    """Runs `command` with logging to stderr, and returns the exit status.

    A user error prints one message without a traceback, and gives status 1. SIGINT and SIGTERM
    print `interrupt_message`, and give 128 plus the signal number.
    """
    logger = logging.getLogger("plml_tf")
    logger.handlers, logger.propagate = [logging.StreamHandler()], False
    logger.setLevel(logging.INFO)
    received_signal = signal.SIGINT

    def handle_sigterm(signal_number: int, frame: object) -> None:
        nonlocal received_signal
        received_signal = signal.SIGTERM
        raise KeyboardInterrupt

    previous_handler = signal.signal(signal.SIGTERM, handle_sigterm)
    try:
        command()
    except (UserError, flags.Error, OSError) as error:
        print(f"Error: {error}", file=sys.stderr)
        return 1
    except KeyboardInterrupt:
        print(f"\n{interrupt_message}", file=sys.stderr)
        return 128 + received_signal
    finally:
        signal.signal(signal.SIGTERM, previous_handler)
    return 0


def parse_flags(flag_values: flags.FlagValues, argv: list[str], usage: str) -> Any:
    """Parses `argv` into `flag_values` and returns them. On --help, prints it and returns None."""
    flags.DEFINE_boolean("help", False, "Show this help.", flag_values, short_name="h")
    names = [name for name in flag_values if name != "h"]
    _require_known_flags(argv[1:], [f"--{name}" for name in names])
    _reject_positional_arguments(flag_values(argv)[1:])
    if flag_values.help:
        print(usage, *(f"  --{name:18}{flag_values[name].help}" for name in names), sep="\n")
        return None
    return flag_values


def apply_overrides(config: ConfigDict, argv: list[str]) -> None:
    """Updates `config` in place from the --config.NAME=VALUE flags in `argv`."""
    valid_flags = ["--workdir", *(f"--config.{name}" for name in flatten_dict(config.to_dict()))]
    _require_known_flags(argv[1:], valid_flags)
    flag_values = flags.FlagValues()
    config_flags.DEFINE_config_dict("config", config, flag_values=flag_values, sys_argv=argv)
    _reject_positional_arguments(flag_values(argv)[1:])


def _require_known_flags(arguments: Sequence[str], valid_flags: Sequence[str]) -> None:
    for argument in arguments:
        flag = argument.partition("=")[0]
        positive_flag = flag.replace("--no", "--", 1)
        if flag.startswith("--") and flag not in valid_flags and positive_flag not in valid_flags:
            raise UserError(f"There is no flag {flag}.{format_suggestion(flag, valid_flags)}")


def _reject_positional_arguments(arguments: Sequence[str]) -> None:
    if arguments:
        raise UserError(f"{arguments[0]!r} is not a flag. Quote values that contain spaces.")


@contextlib.contextmanager
def suppress_native_logs() -> Iterator[None]:
    """Redirects stderr to the null device, unless the user has set TF_CPP_MIN_LOG_LEVEL.

    TensorFlow logs during its import, before that variable takes effect.
    """
    if "TF_CPP_MIN_LOG_LEVEL" in os.environ:
        yield
        return
    os.environ["TF_CPP_MIN_LOG_LEVEL"] = "3"
    saved_descriptor = os.dup(_STDERR_DESCRIPTOR)
    with open(os.devnull, "wb") as null_device:
        os.dup2(null_device.fileno(), _STDERR_DESCRIPTOR)
    try:
        yield
    finally:
        os.dup2(saved_descriptor, _STDERR_DESCRIPTOR)
        os.close(saved_descriptor)
