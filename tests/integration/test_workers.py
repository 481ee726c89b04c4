"""Multi-worker runs on loopback: agreement, failures, signals and cluster resolution."""

import contextlib
import json
import signal
import socket
import subprocess
import sys
import time

import numpy as np
import pytest

from plml_tf import experiment
from plml_tf.distribute import cluster, port_filter, watchdog
from plml_tf.errors import UserError
from plml_tf.utils import files
from tests.support import create_tiny_config, create_tiny_flags, get_user_environment

OVERRIDES = {
    "pretrain.supervised_share": 0.0,
    "pretrain.threshold": 0.1,
    "pretrain.steps": 2,
    "meta.steps": 2,
    "meta.episodes_per_step": 2,
    "input_pipeline": "device",
    "eval.episodes": 400,
    "eval.shots": (5,),
}


@contextlib.contextmanager
def start_workers(image_directory, directory, num_started=2, overrides=OVERRIDES):
    """Yields the processes. Each has its own working directory, to detect non-chief writes."""
    with (
        socket.create_server(("localhost", 0)) as first_server,
        socket.create_server(("localhost", 0)) as second_server,
    ):
        addresses = [
            f"localhost:{server.getsockname()[1]}" for server in (first_server, second_server)
        ]
    overrides = overrides | {"distribute": "multi_worker"}
    flags = [
        *create_tiny_flags(image_directory),
        *(f"--config.{name}={value}" for name, value in overrides.items()),
    ]
    processes = []
    try:
        for index in range(num_started):
            (directory / str(index)).mkdir(exist_ok=True)
            tf_config = {
                "cluster": {"worker": addresses},
                "task": {"type": "worker", "index": index},
            }
            process = subprocess.Popen(
                [sys.executable, "-m", "plml_tf.main", *flags, "--workdir=run"],
                env=get_user_environment() | {"TF_CONFIG": json.dumps(tf_config)},
                cwd=directory / str(index),
                stdout=subprocess.PIPE,
                stderr=subprocess.PIPE,
                text=True,
            )
            process.port = int(addresses[index].partition(":")[2])
            processes.append(process)
        yield processes
    finally:
        for process in processes:
            process.kill()
            process.communicate()


def can_connect(port, source, destination="127.0.0.1"):
    try:
        socket.create_connection((destination, port), 0.3, (source, 0)).close()
    except TimeoutError:
        return False
    return True


def test_two_workers_match_one_worker_and_only_the_chief_writes(image_directory, tmp_path):
    with start_workers(image_directory, tmp_path) as processes:
        (table, log), non_chief = (process.communicate(timeout=300) for process in processes)
    assert [process.returncode for process in processes] == [0, 0], (log, non_chief)
    assert "Devices: 2 CPU in 2 workers" in log
    assert "transductive" in table
    assert non_chief == ("", "")
    assert not list((tmp_path / "1").iterdir())

    single_results = experiment.run(
        create_tiny_config(image_directory, **OVERRIDES | {"input_pipeline": "host"}),
        tmp_path / "single",
    )
    for stage in ("pretrain", "meta"):
        paths = [tmp_path / run / f"checkpoints/{stage}-latest.npz" for run in ("0/run", "single")]
        actual, expected = map(files.read_arrays, paths)
        for name, array in expected.items():
            np.testing.assert_allclose(actual[name], array, atol=2e-4, err_msg=name)
    distributed_results = files.read_json(tmp_path / "0/run/results.json")
    for actual_row, expected_row in zip(
        distributed_results["few_shot"], single_results["few_shot"], strict=True
    ):
        assert actual_row["accuracy"] == pytest.approx(expected_row["accuracy"], abs=0.1)
    assert distributed_results["pseudo_label_accuracy"] == single_results["pseudo_label_accuracy"]


def test_workers_exit_together_on_kill_or_sigterm_and_resume(image_directory, tmp_path):
    long_run = OVERRIDES | {
        "pretrain.steps": 10**6,
        "checkpoint_every": 3,
        "input_pipeline": "host",
    }
    checkpoint = tmp_path / "0/run/checkpoints/pretrain-latest.npz"

    def wait_for_checkpoint_after(step, processes):
        while not checkpoint.exists() or files.read_arrays(checkpoint)["progress/step"] <= step:
            assert processes[0].poll() is None, processes[0].communicate()
            time.sleep(0.05)

    with start_workers(image_directory, tmp_path, overrides=long_run) as (chief, non_chief):
        wait_for_checkpoint_after(0, [chief])
        for worker in (chief, non_chief):
            assert can_connect(worker.port, "127.0.0.1")
            assert not can_connect(worker.port, "127.0.0.2")
        non_chief.kill()
        log = chief.communicate(timeout=60)[1]
    assert chief.returncode != 0
    assert watchdog.RESUME_HINT in log
    assert "Traceback" not in log

    saved_step = files.read_arrays(checkpoint)["progress/step"]
    with start_workers(image_directory, tmp_path, overrides=long_run) as (chief, non_chief):
        wait_for_checkpoint_after(saved_step, [chief])
        non_chief.send_signal(signal.SIGTERM)
        log, _ = (process.communicate(timeout=60)[1] for process in (chief, non_chief))
    assert f"Resuming pretrain after step {saved_step}." in log
    assert f"Saved pretrain at step {files.read_arrays(checkpoint)['progress/step']}." in log
    assert (chief.returncode, non_chief.returncode) == (130, 143)


def test_watchdog_reports_a_worker_that_never_starts(image_directory, tmp_path):
    with start_workers(
        image_directory, tmp_path, num_started=1, overrides={"worker_timeout": 1}
    ) as (chief,):
        log = chief.communicate(timeout=60)[1]
    assert chief.returncode != 0
    assert "has not started within worker_timeout" in log


@pytest.mark.parametrize(
    ("rank", "node", "local_id", "expected"),
    [
        (0, "node9", 0, "node9:20016"),
        (1, "node9", 1, "node9:20017"),
        (2, "node10", 0, "node10:20016"),
    ],
)
def test_slurm_task_gets_an_address_on_its_own_node(monkeypatch, rank, node, local_id, expected):
    monkeypatch.delenv("TF_CONFIG", raising=False)
    step = {"STEP_NUM_TASKS": 3, "STEP_NODELIST": "node[9-10]", "STEP_TASKS_PER_NODE": "2,1"}
    for name, value in (step | {"PROCID": rank, "LOCALID": local_id, "JOB_ID": 751}).items():
        monkeypatch.setenv(f"SLURM_{name}", str(value))
    monkeypatch.setenv("SLURMD_NODENAME", node)
    resolver = cluster.find_cluster()
    addresses = resolver.cluster_spec().job_tasks("worker")
    assert sorted(addresses) == ["node10:20016", "node9:20016", "node9:20017"]
    assert addresses[resolver.task_id] == expected
    with pytest.raises(UserError, match="distribute=multi_worker"):
        cluster.select_cluster("auto")
    monkeypatch.setenv("SLURM_STEP_NUM_TASKS", "1")
    assert cluster.select_cluster("multi_worker") is None


def test_run_refuses_a_cluster_by_default(image_directory, tmp_path, monkeypatch):
    tf_config = {"cluster": {"worker": ["localhost:1", "localhost:2"]}}
    monkeypatch.setenv(
        "TF_CONFIG", json.dumps(tf_config | {"task": {"type": "worker", "index": 0}})
    )
    with pytest.raises(UserError, match="distribute=multi_worker"):
        experiment.run(create_tiny_config(image_directory), tmp_path / "run")
    assert not (tmp_path / "run").exists()
    assert cluster.select_cluster("local") is None


def test_restrict_port_admits_only_listed_addresses_once_the_server_listens(monkeypatch):
    monkeypatch.setenv("TF_GRPC_REUSE_PORT", "")  # So that it is restored afterward.
    with socket.create_server(("localhost", 0)) as other_server:
        port = other_server.getsockname()[1]
        with pytest.raises(UserError, match=f"cannot reserve port {port}"):
            port_filter.restrict_port(port, ("127.0.0.3",))
    port_filter.restrict_port(port, ("127.0.0.3", "127.0.0.5"))
    assert not can_connect(port, "127.0.0.3")
    with port_filter._bind_like_grpc(port, socket.SO_REUSEPORT) as server:
        server.listen()
        accepted_hosts = [host for host in range(2, 7) if can_connect(port, f"127.0.0.{host}")]
        assert accepted_hosts == [3, 5]
        assert server.family == socket.AF_INET or can_connect(port, "::1", "::1")


def test_restrict_port_refuses_without_socket_filters(monkeypatch):
    monkeypatch.setattr(sys, "platform", "darwin")
    with pytest.raises(UserError, match="does not start: socket filters need Linux"):
        port_filter.restrict_port(1, ("localhost",))


@pytest.mark.parametrize(
    "text",
    [
        "{not json",
        '{"cluster": {"worker": ["localhost:1", "localhost:2"]}}',
        '{"cluster": {"worker": ["localhost:1", "localhost:2"]}, '
        '"task": {"type": "worker", "index": 2}}',
    ],
)
def test_find_cluster_rejects_an_invalid_tf_config(monkeypatch, text):
    monkeypatch.setenv("TF_CONFIG", text)
    with pytest.raises(UserError, match="TF_CONFIG does not describe"):
        cluster.find_cluster()
