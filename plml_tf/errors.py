"""The error type for invalid settings and data, and helpers that format its messages."""

import difflib
from collections.abc import Iterable, Sequence


class UserError(Exception):
    """An invalid setting or input. The command line prints it without a traceback."""


def require_choice(setting: str, value: str, choices: Iterable[str]) -> None:
    """Raises `UserError` if the `value` of `setting` is not in `choices`."""
    choices = list(choices)
    if value not in choices:
        valid_values = ", ".join(choices) or "(none is registered)"
        raise UserError(f"{setting} is {value!r}; it must be one of: {valid_values}.")


def format_suggestion(value: str, valid_names: Iterable[str]) -> str:
    """Returns a sentence that suggests the closest of `valid_names`, or an empty string."""
    matches = difflib.get_close_matches(value, list(valid_names), n=1)
    return f" Did you mean {matches[0]}?" if matches else ""


def format_truncated_list(names: Sequence[str], max_count: int = 5) -> str:
    """Joins the first `max_count` of `names`, and appends the number of omitted ones."""
    suffix = f" and {len(names) - max_count} more" if len(names) > max_count else ""
    return ", ".join(names[:max_count]) + suffix
