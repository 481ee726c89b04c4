import errno
import fcntl
import shutil

import filelock
import pytest

from plml_tf.utils import locks


@pytest.fixture
def without_flock(monkeypatch):
    def fail(*_):
        raise OSError(errno.ENOSYS, "Function not implemented")

    monkeypatch.setattr(fcntl, "flock", fail)
    monkeypatch.setattr(locks, "_LEASE_SECONDS", 1.0)


def test_acquire_lock_without_flock_refuses_a_live_holder(tmp_path, without_flock):
    with locks.acquire_lock(tmp_path / "lock"), pytest.raises(filelock.Timeout):
        locks.acquire_lock(tmp_path / "lock", blocking=False)


def test_acquire_lock_without_flock_takes_over_a_lease_that_is_not_renewed(tmp_path, without_flock):
    # The copy names a process that is alive here, as a holder on another node may seem to be.
    with locks.acquire_lock(tmp_path / "other"):
        shutil.copy(tmp_path / "other.lease", tmp_path / "lock.lease")
    stale_claim = (tmp_path / "lock.lease").read_bytes()
    with locks.acquire_lock(tmp_path / "lock", blocking=False):
        assert (tmp_path / "lock.lease").read_bytes() != stale_claim
