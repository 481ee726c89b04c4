"""Times one implementation of one job, for compare_peers.py: SIDE JOB_FILE TEMP_DIRECTORY.

Each side compiles, reports that it is ready, waits for a line of input, and prints its time.
"""

import json
import multiprocessing
import os
import signal
import statistics
import sys
import time
import types
from pathlib import Path

import numpy as np

from benchmarks.speed.timing import QUERIES, WAYS

NUM_CLASSES, NUM_LABELED, NUM_UNLABELED = 64, 64, 448
NUM_ROUNDS, STEPS_PER_ROUND = 5, 10
WARMUP_SECONDS, TIMED_SECONDS = 3, 4


def print_report(**fields):
    print("\n" + json.dumps(fields), flush=True)


def wait_for_start():
    print_report()
    sys.stdin.readline()


def measure_milliseconds(run_step, synchronize):
    """Returns the median time per step over several rounds, after one that warms up."""
    rounds = []
    for _ in range(1 + NUM_ROUNDS):
        start = time.perf_counter()
        for index in range(STEPS_PER_ROUND):
            run_step(index)
        synchronize()
        rounds.append(1000 * (time.perf_counter() - start) / STEPS_PER_ROUND)
    return statistics.median(rounds[1:])


def time_ours(job):
    import jax

    from benchmarks.gpu.train_lowered import Program, get_section, load_values

    archive = np.load(job.path)
    step, series = Program(archive, "step"), get_section("series", archive)
    values, learning_rate = load_values(archive), np.float32(archive["config/learning_rate"])

    def run_step(index):
        step(values, learning_rate=learning_rate, **{n: a[index] for n, a in series.items()})

    wait_for_start()
    fields = {}
    # After one step, the optimizer's momentum is a multiple of the gradient.
    if on_cpu := get_section("on_cpu", archive):
        run_step(0)
        actual = np.concatenate([np.ravel(values[name])[: len(a)] for name, a in on_cpu.items()])
        expected = np.concatenate(list(on_cpu.values()))
        fields["gradient_error"] = float(
            np.linalg.norm(actual - expected) / np.linalg.norm(expected)
        )
    milliseconds = measure_milliseconds(run_step, lambda: jax.block_until_ready(values))
    print_report(milliseconds=milliseconds, **fields)


def create_fixmatch_update(job):
    """Returns FlexMatch's update, without its augmentation, class thresholds and weight average."""
    import torch
    from torch.nn import functional

    from benchmarks.speed.peers.networks import WIDTHS, Embedding

    model = torch.nn.Sequential(Embedding(job), torch.nn.Linear(WIDTHS[job.network], NUM_CLASSES))
    optimizer = torch.optim.SGD(
        model.parameters(), 0.03, 0.9, weight_decay=1e-3, nesterov=True, fused=True
    )

    def update(images, labels):
        labeled, strong, weak = model(images).split([NUM_LABELED, NUM_UNLABELED, NUM_UNLABELED])
        confidences, pseudo_labels = weak.detach().softmax(1).max(1)
        losses = functional.cross_entropy(strong, pseudo_labels, reduction="none")
        loss = functional.cross_entropy(labeled, labels) + (losses * (confidences > 0.95)).mean()
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()

    return update


def create_tuned_step(job):
    """Returns a step on a fixed batch that is already on the device."""
    import torch

    from benchmarks.speed.peers import maml_family, with_easyfsl

    def create_images(count):
        images = torch.rand(count, 3, job.size, job.size)
        return images.contiguous(memory_format=torch.channels_last)

    with torch.device(job.device):
        if job.name == "flexmatch":
            update = create_fixmatch_update(job)
            batch = [create_images(NUM_LABELED + 2 * NUM_UNLABELED), torch.arange(NUM_LABELED)]
        elif job.name == "plml_ep":
            update, episode = with_easyfsl.create_update_function(job), []
            for count in (with_easyfsl.SHOTS, QUERIES):
                episode += [
                    create_images(WAYS * count),
                    torch.arange(WAYS).repeat_interleave(count),
                ]
            batch = [[*episode, torch.arange(WAYS)]]
        else:
            update = maml_family.create_update_function(job)
            batch = [[create_images(WAYS * (job.shots + QUERIES)) for _ in range(job.tasks)]]
    return lambda _: update(*batch)


def time_tuned(job):
    import torch

    torch.backends.cudnn.benchmark = True
    torch.set_float32_matmul_precision("high")
    # CUDA graphs cannot capture the default stream.
    with torch.cuda.stream(stream := torch.cuda.Stream()):
        run_step = create_tuned_step(job)
        for index in range(3):
            run_step(index)
        torch.cuda.empty_cache()
        wait_for_start()
        without_graph = measure_milliseconds(run_step, torch.cuda.synchronize)
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph(), stream=stream):
        run_step(0)
    with_graph = measure_milliseconds(lambda _: graph.replay(), torch.cuda.synchronize)
    print_report(milliseconds=min(with_graph, without_graph), without_graph=without_graph)


class SteadyStateTimer:
    """Times a library's own loop once its loaders' queues have drained, then ends the process."""

    def __init__(self, synchronize):
        self._synchronize, self._tick_times = synchronize, []

    def tick(self):
        self._synchronize()
        self._tick_times.append(time.perf_counter())
        times = np.array(self._tick_times)
        timed = times[times > times[0] + WARMUP_SECONDS]
        if len(timed) > 3 and timed[-1] - timed[0] > TIMED_SECONDS:
            print_report(milliseconds=1000 * np.diff(timed).mean())
            os.killpg(0, signal.SIGKILL)  # The group is this process and its loaders.


def time_shipped(job):
    import torch

    from benchmarks.speed.peers import jobs

    multiprocessing.set_start_method("fork")
    module = jobs.import_peer(job.name)
    torch.backends.cudnn.benchmark = True
    wait_for_start()
    module.train(job, SteadyStateTimer(torch.cuda.synchronize))


if __name__ == "__main__":
    side, path, temp_directory = sys.argv[1:]
    network, size, name, _ = Path(path).stem.split("-")
    job = types.SimpleNamespace(network=network, size=int(size), name=name, shots=1, tasks=4)
    job.path, job.temp_directory, job.library, job.tuned = (
        path,
        temp_directory,
        "torchmeta",
        side == "tuned",
    )
    job.device, job.num_workers = "cuda", os.cpu_count() // 2 - 1
    {"ours": time_ours, "tuned": time_tuned, "shipped": time_shipped}[side](job)
