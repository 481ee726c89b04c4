"""Progress bars that show the remaining time."""

import logging
import sys

from tqdm import tqdm


def create_progress_bar(title: str | None, total: int, unit: str, initial: int = 0) -> tqdm:
    """Returns a bar on standard error, disabled if `title` is None or only errors are logged.

    If standard error is not a terminal, the bar is updated every 30 seconds.
    """
    is_terminal = sys.stderr.isatty()
    return tqdm(
        desc=title,
        disable=title is None or logging.getLogger("plml_tf").level > logging.WARNING,
        total=total,
        initial=initial,
        unit=unit,
        smoothing=0.05,
        dynamic_ncols=True,
        delay=0.5 if is_terminal else 2,
        mininterval=0.2 if is_terminal else 30,
        maxinterval=60,
    )
