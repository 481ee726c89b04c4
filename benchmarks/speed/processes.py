"""Runs the implementations of a job as time-sliced processes, of which one is active at a time.

A shared machine's speed drifts by half within a minute. Short slices expose all to the same drift.
"""

import contextlib
import json
import os
import signal
import subprocess
import sys
import tempfile
from pathlib import Path

_CHECKOUT = Path(__file__).parents[2]


class TimedProcess:
    """A process that uses `timing.wait_for_time_slice` and `timing.report_and_exit`."""

    def __init__(self, command, job, environment=()):
        self._job = job
        self._log = tempfile.TemporaryFile("w+")  # noqa: SIM115  `close` closes it.
        self._process = subprocess.Popen(
            [*command, json.dumps(job)],
            env=os.environ | {"PYTHONPATH": str(_CHECKOUT), **dict(environment)},
            stdout=self._log,
            stderr=self._log,
            start_new_session=True,
        )

    def wait_until_suspended(self):
        """Returns True once the process is suspended, or False once it has exited."""
        is_suspended = os.WIFSTOPPED(os.waitpid(self._process.pid, os.WUNTRACED)[1])
        if not is_suspended:
            self._send_signal(signal.SIGKILL)  # To its data loaders.
        return is_suspended

    def run_time_slice(self):
        self._send_signal(signal.SIGCONT)
        return self.wait_until_suspended()

    def read_report(self):
        """Returns the report, or None if the process failed, as when it runs out of memory."""
        self._log.seek(0)
        lines = self._log.read().splitlines()
        reports = [json.loads(line) for line in lines if line.startswith('{"seconds"')]
        if not reports:
            print(f"{self._job} failed:", *lines[-8:], sep="\n", file=sys.stderr)
        return reports[0] if reports else None

    def close(self):
        self._send_signal(signal.SIGKILL)
        self._log.close()

    def _send_signal(self, signal_number):
        with contextlib.suppress(ProcessLookupError):
            os.killpg(self._process.pid, signal_number)


def run_interleaved(*process_arguments):
    """Returns one report per tuple of `TimedProcess` arguments.

    The processes start concurrently, since nothing is timed before the first suspension.
    """
    with contextlib.ExitStack() as stack:
        processes = [
            stack.enter_context(contextlib.closing(TimedProcess(*arguments)))
            for arguments in process_arguments
        ]
        suspended = [process for process in processes if process.wait_until_suspended()]
        while suspended:
            suspended = [process for process in suspended if process.run_time_slice()]
        return [process.read_report() for process in processes]
