"""`WorkerGroup` within one process. tests/integration/test_workers.py starts several."""

import numpy as np
import pytest

from plml_tf.distribute.worker_group import WorkerGroup
from plml_tf.errors import UserError
from tests.support import create_two_devices


@pytest.fixture
def chief():
    """The chief of two workers, which records in `exchanges` what it would send to its peer."""
    group = WorkerGroup()
    group.num_workers, group.exchanges = 2, []

    def all_gather(value):
        if group.num_workers > 1:
            group.exchanges.append(value)
        return [value, None]

    group.all_gather = all_gather
    return group


def test_run_on_chief_keeps_nested_collectives_local(chief):
    def call_collectives():
        return chief.reduce_any(True), chief.run_on_chief(lambda: 7)

    assert chief.run_on_chief(call_collectives) == (True, 7)
    assert chief.exchanges == [(True, 7)]


def test_run_on_chief_sends_its_error_to_the_other_workers(chief, tmp_path):
    with pytest.raises(UserError, match="missing"):
        chief.run_on_chief((tmp_path / "missing").read_text)
    assert list(map(type, chief.exchanges)) == [UserError]


@pytest.mark.parametrize("job_count", [0, 1, 64, 131])
def test_map_jobs_keeps_the_order_and_alternates_devices(job_count):
    group = create_two_devices().worker_group
    actual = list(group.map_jobs(lambda job, device: (job, device), range(job_count)))
    assert actual == list(enumerate(np.resize(group.devices, job_count)))
