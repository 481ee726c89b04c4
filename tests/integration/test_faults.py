"""Runs that are killed, interrupted or out of disk space."""

import os
import shutil
import signal
import subprocess
import sys
import time

import numpy as np
import pytest
import tensorflow as tf

from plml_tf import experiment
from plml_tf.data.array_cache import ArrayCache
from plml_tf.errors import UserError
from plml_tf.serving.metadata import ExportMetadata
from plml_tf.training import signals
from plml_tf.utils import files
from tests.support import (
    assert_same_arrays,
    create_tiny_config,
    create_tiny_flags,
    get_user_environment,
    run_python,
)

CHANGES = {"pretrain.steps": 150, "meta.steps": 100, "pretrain.threshold": 0.2}


def test_run_resumes_after_repeated_signals_to_identical_checkpoints(image_directory, tmp_path):
    workdir = tmp_path / "interrupted"
    command = ["-m", "plml_tf.main", *create_tiny_flags(image_directory), f"--workdir={workdir}"]
    command += [f"--config.{name}={value}" for name, value in CHANGES.items()]

    def stop_when_file_exists(pattern, signal_number, *flags):
        with subprocess.Popen(
            [sys.executable, *command, *flags],
            env=get_user_environment(),
            stderr=subprocess.PIPE,
            text=True,
            preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),
        ) as process:
            while process.poll() is None and not list(workdir.glob(pattern)):
                time.sleep(0.02)
            time.sleep(0.2 * (signal_number != signal.SIGKILL))
            process.send_signal(signal_number)
            log = process.communicate()[1]
        assert "Traceback" not in log
        return process.returncode, log

    status, log = stop_when_file_exists("tensorboard/pretrain/*", signal.SIGINT)
    step = files.read_arrays(workdir / "checkpoints/pretrain-latest.npz")["progress/step"]
    assert (status, f"Saved pretrain at step {step}." in log) == (130, True)
    status, log = stop_when_file_exists(
        "*/meta-latest.npz", signal.SIGKILL, "--config.checkpoint_every=5"
    )
    assert (status, f"Resuming pretrain after step {step}." in log) == (-signal.SIGKILL, True)
    status, log = stop_when_file_exists(".partial-export", signal.SIGKILL)
    assert (status, "Resuming meta after step" in log) == (-signal.SIGKILL, True)

    config = create_tiny_config(image_directory, **CHANGES)
    assert experiment.run(config, workdir) == experiment.run(config, tmp_path / "uninterrupted")
    assert not list(workdir.rglob(".partial-*"))
    saved = sorted(path.name for path in (workdir / "checkpoints").iterdir())
    assert len(saved) == 5  # The latest and final of each stage, and the pseudo-labels.
    for name in saved:
        paths = [tmp_path / run / "checkpoints" / name for run in ("interrupted", "uninterrupted")]
        assert_same_arrays(*map(files.read_arrays, paths))


def test_defer_signals_defers_the_first_interrupt_but_not_the_second():
    def send_interrupts(count, deferred):
        with signals.defer_signals() as received:
            for _ in range(count):
                signal.raise_signal(signal.SIGINT)
            deferred += received

    previous_handler = signal.signal(signal.SIGINT, signal.default_int_handler)
    try:
        for count, expected in ((1, [signal.SIGINT]), (2, [])):
            deferred = []
            with pytest.raises(KeyboardInterrupt):
                send_interrupts(count, deferred)
            assert deferred == expected
            assert signal.getsignal(signal.SIGINT) is signal.default_int_handler
    finally:
        signal.signal(signal.SIGINT, previous_handler)


@pytest.mark.skipif(not os.path.exists("/dev/full"), reason="/dev/full simulates a full disk.")
def test_export_on_a_full_disk_raises_user_error_and_keeps_the_weights(
    image_directory, finished_run, tmp_path, monkeypatch
):
    workdir = shutil.copytree(finished_run, tmp_path / "run", ignore=lambda *_: ["export"])
    with monkeypatch.context() as patch:
        patch.setattr(
            ExportMetadata, "write", lambda *_: tf.io.write_file("/dev/full", bytes(2**16))
        )
        with pytest.raises(
            UserError, match=r"Out of memory or disk space.*No space left on device"
        ):
            experiment.run(create_tiny_config(image_directory), workdir)
    assert not list(workdir.glob("*export"))
    before = files.read_json(finished_run / "results.json")
    assert experiment.run(create_tiny_config(image_directory), workdir) == before


def test_array_cache_stays_usable_after_a_full_disk(tmp_path, monkeypatch):
    def raise_disk_full(descriptor):
        raise OSError("No space left on device")

    cache = ArrayCache(tmp_path / "cache", (2,), np.uint8)
    cache.add([b"a" * 16], np.uint8([[1, 2]]))
    with monkeypatch.context() as patch:
        patch.setattr(os, "fsync", raise_disk_full)
        with pytest.raises(OSError, match="No space"):
            cache.add([b"b" * 16], np.uint8([[3, 4]]))
    cache.add([b"c" * 16, b"a" * 16], np.uint8([[5, 6], [7, 8]]))
    indices = cache.find_indices([b"a" * 16, b"b" * 16, b"c" * 16])
    assert indices.tolist() == [0, -1, 1]
    assert cache.select(indices)[[0, 2]].tolist() == [[1, 2], [5, 6]]


def test_decoding_processes_exit_when_the_parent_is_killed():
    script = """
import contextlib, os, time
from plml_tf.data import reading
from plml_tf.data.sources import source
parent, files = os.getpid(), [source.EncodedImage("", 0, "")] * 3000
def kill(_):
    with contextlib.suppress(ProcessLookupError):
        os.kill(parent, 9)
    time.sleep(60)
reading.map_in_parallel(kill, files, [])
"""
    # The pipes close only after every process that inherited them has exited.
    pipes = {"capture_output": True, "env": get_user_environment(), "timeout": 30}
    assert subprocess.run([sys.executable, "-c", script], **pipes).returncode == -signal.SIGKILL


def test_run_on_2000_classes_stays_below_256_open_files(tmp_path):
    rng = np.random.default_rng(0)
    for number in range(2000):
        (tmp_path / f"images/{number}").mkdir(parents=True)
        for index in range(2):
            (tmp_path / f"images/{number}/{index}.ppm").write_bytes(b"P6 2 2 255 " + rng.bytes(12))
    changes = {"data.labels_per_class": 0, "data.test_per_class": 0, "pretrain.method": "none"}
    changes |= {"meta.method": "protonet", "eval.unlabeled": 0, "eval.dirichlet": 0}
    changes |= {f"{s}.{n}": 1 for s in ("meta", "validation", "eval") for n in ("shots", "queries")}
    script = (
        "import resource, runpy; resource.setrlimit(resource.RLIMIT_NOFILE, (256, 256)); "
        "runpy.run_module('plml_tf.main', run_name='__main__')"
    )
    flags = [
        *create_tiny_flags(tmp_path / "images"),
        *(f"--config.{k}={v}" for k, v in changes.items()),
    ]
    result = run_python("-c", script, *flags, f"--workdir={tmp_path / 'run'}")
    assert result.returncode == 0, result.stderr
    assert "1280 base classes" in result.stderr
