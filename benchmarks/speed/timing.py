"""Job parsing, timing and reporting for the processes of `compare_peers`. It needs only NumPy."""

import json
import os
import resource
import signal
import sys
import time
import types

import numpy as np

# An update's time grows with the number of picked queries, which is small and variable for an
# untrained network. So both implementations pick the first 30, about as many as trained GP-BOIL.
PICKS = 30
WAYS, QUERIES = 5, 15

_MIN_STEPS, _MIN_TOTAL_SECONDS = 3, 4
# One or two steps suffice if together they take longer than this.
_SLOW_JOB_SECONDS = 6
_TIME_SLICE_SECONDS = 0.4


def wait_for_time_slice():
    """Suspends this process and its data loaders until `run_interleaved` resumes them."""
    os.killpg(0, signal.SIGSTOP)


class StepTimer:
    """Times the intervals between calls to `tick`, then reports the result and exits."""

    def __init__(self):
        self._step_seconds, self._last_tick, self._slice_deadline = [], None, 0

    def tick(self, scale=1):
        """Marks the end of a step. The reported time is `scale` times that of one step."""
        if self._last_tick:  # The first step, which traces or compiles, is not timed.
            self._step_seconds.append(time.perf_counter() - self._last_tick)
            self._report_if_complete(scale)
        if time.perf_counter() > self._slice_deadline:
            wait_for_time_slice()
            self._slice_deadline = time.perf_counter() + _TIME_SLICE_SECONDS
        self._last_tick = time.perf_counter()

    def _report_if_complete(self, scale):
        seconds = np.array(self._step_seconds)
        if len(seconds) < _MIN_STEPS and len(seconds) * seconds.min() > _SLOW_JOB_SECONDS:
            report_and_exit(scale * seconds.min())
        if len(seconds) >= _MIN_STEPS and seconds.sum() > _MIN_TOTAL_SECONDS:
            report_and_exit(scale * np.median(seconds))


def time_once(function):
    """Times one call of `function`, reports the result and exits."""
    wait_for_time_slice()
    start_time = time.perf_counter()
    function()
    report_and_exit(time.perf_counter() - start_time)


def parse_job():
    """Returns the job that `run_interleaved` passed as JSON on the command line."""
    return types.SimpleNamespace(**json.loads(sys.argv[1]))


def report_and_exit(seconds):
    """Prints `seconds` and the peak memory of this process, excluding its data loaders."""
    gigabytes = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 2**20
    # The newline terminates a progress bar's line.
    print("\n" + json.dumps({"seconds": seconds, "gigabytes": gigabytes}), flush=True)
    os._exit(0)
