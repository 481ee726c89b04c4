"""Interprocess locks that are released when their holder exits, on any file system."""

import errno
import os
import sys
from pathlib import Path

import filelock

_LEASE_SECONDS = 60.0
_FLOCK_UNSUPPORTED = (errno.ENOSYS, errno.ENOLCK, errno.EOPNOTSUPP)


def acquire_lock(path: Path, blocking: bool = True) -> filelock.AcquireReturnProxy:
    """Returns a context manager that holds the lock `path`.

    Some cluster file systems lack `flock`. There the holder renews a lease, which another node
    takes over once it has been unchanged for `_LEASE_SECONDS`.

    Raises:
        filelock.Timeout: If not `blocking`, and a live process holds the lock.
    """
    try:
        return filelock.FileLock(path, fallback_to_soft=False).acquire(blocking=blocking)
    except OSError as error:
        if error.errno not in _FLOCK_UNSUPPORTED:
            raise

    def exit_process(compromise: filelock.LeaseCompromise) -> None:
        print(f"\nError: This process lost the lock {path}, and has stopped.", file=sys.stderr)
        os._exit(1)  # It runs on the heartbeat thread, and the main thread must write no more.

    lease = filelock.SoftFileLease(
        f"{path}.lease", lease_duration=_LEASE_SECONDS, on_compromise=exit_process
    )
    return lease.acquire(timeout=-1 if blocking else 1.5 * _LEASE_SECONDS)
