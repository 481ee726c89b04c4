"""Times each job in this package and in its PyTorch peer, and prints a table. run.sh starts it.

Each implementation runs in a separate process, with the same images, network and batch size.
"""

import argparse
import collections
import fnmatch
import signal
import sys
import tempfile
from pathlib import Path

import numpy as np
from PIL import Image

from benchmarks.speed.processes import run_interleaved
from benchmarks.speed.timing import PICKS, QUERIES, WAYS

OUR_COMMAND = (sys.executable, "-m", "benchmarks.speed.our_jobs")
MAML_METHODS = ("maml", "anil", "boil", "gp_maml", "gp_anil", "gp_boil")
NETWORK_JOBS = (
    *("flexmatch", "proto", "plml_ep"),
    *(f"{method}:{shots}" for method in MAML_METHODS for shots in (1, 5)),
    "test_images",
)
OTHER_JOBS = ("test_features", "pngs", "pngs:again", "jpegs", "jpegs:again")
# Keeps glibc from returning freed memory to the system after every step.
MALLOC_ENVIRONMENT = {"MALLOC_MMAP_THRESHOLD_": str(2**32), "MALLOC_TRIM_THRESHOLD_": str(2**36)}
COLUMNS = (
    *("Job", "Network", "float32, ms", "Peer, ms", "Speedup", "Fraction of peak"),
    *("Default, ms", "Tuned peer, ms", "Speedup", "GB", "Peer, GB"),
)


def count_forward_flops(network, image_size):
    """Returns the multiplications and additions in the convolutions, for one image."""
    is_residual = network == "resnet12"
    flops, input_channels = 0, 3
    for channels in (64, 128, 256, 512) if is_residual else (64,) * 4:
        weight_count = 9 * input_channels * channels
        if is_residual:  # Two more 3x3 convolutions, and the shortcut.
            weight_count += (18 * channels + input_channels) * channels
        flops += 2 * image_size**2 * weight_count
        image_size = (image_size + 1) // 2 if is_residual else image_size // 2
        input_channels = channels
    return flops


def count_forward_passes(job):
    """Returns a job's cost in single-image forward passes.

    A pass with its gradient counts 3, and one that is differentiated twice counts 9.
    """
    name = job["name"]
    if name not in MAML_METHODS:
        passes = {"flexmatch": 3 * (64 + 448) + 448, "proto": 300, "plml_ep": 300}
        return passes.get(name, 12_000)
    support_size, query_size = WAYS * job["shots"], WAYS * QUERIES
    adapts_backbone = not name.endswith("anil")
    inner_cost = 9 if adapts_backbone else 3
    passes = inner_cost * support_size + 3 * query_size
    if name.startswith("gp_"):
        passes += 3 * (support_size + query_size) + inner_cost * PICKS
        if adapts_backbone:  # The graph's features need a first adaptation.
            passes += inner_cost * support_size
    return job["tasks"] * passes


def write_photos(cifar_directory, output_directory):
    """Writes 300 JPEGs of 12 megapixels: enlarged CIFAR images with noise, about 3 MB each."""
    noise = np.random.default_rng(0).integers(0, 16, (3000, 4000, 3), np.uint8)
    for class_index, path in enumerate(sorted(Path(cifar_directory).rglob("*.png"))[::2000]):
        enlarged = np.asarray(Image.open(path).convert("RGB").resize((4000, 3000)))
        photo_path = output_directory / f"{class_index}/0.jpg"
        photo_path.parent.mkdir(parents=True)
        Image.fromarray(np.minimum(enlarged, 240) + noise).save(photo_path, quality=90)
        for index in range(1, 10):  # The trailing byte gives each copy its own cache key.
            photo_path.with_stem(str(index)).write_bytes(photo_path.read_bytes() + bytes([index]))


def measure_job(job, options):
    """Returns the median seconds and the median gigabytes, each by implementation."""
    peer_command = (options.peer, "-m", "benchmarks.speed.peers.jobs")
    untuned = {"ours": (OUR_COMMAND, job | {"precision": "float32"})}
    for library in options.maml_libraries.split(",") if job["name"] in MAML_METHODS else [""]:
        untuned[f"peer {library}"] = (peer_command, job | {"library": library, "tuned": False})
    tuned = {
        "default": (OUR_COMMAND, job | {"precision": "auto"}),
        "tuned": (peer_command, job | {"library": "torchmeta", "tuned": True}, MALLOC_ENVIRONMENT),
    }
    groups = [untuned, tuned] if job["network"] and options.tuned else [untuned]
    measurements = collections.defaultdict(list)
    for group in groups * options.repeats:
        for name, report in zip(group, run_interleaved(*group.values()), strict=True):
            values = (report["seconds"], report["gigabytes"]) if report else (np.inf, np.inf)
            measurements[name].append(values)
    medians = np.median(list(measurements.values()), axis=1)
    return [dict(zip(measurements, column, strict=True)) for column in medians.T]


def format_row(job, seconds, gigabytes, peak_flops):
    """Returns the table cells of one job, in the order of `COLUMNS`."""

    def format_comparison(ours, peer):
        if ours not in seconds:
            return ["", "", ""]
        milliseconds = [f"{1000 * seconds[name]:,.0f}" for name in (ours, peer)]
        return [*milliseconds, f"{seconds[peer] / seconds[ours]:.1f}"]

    fastest_peer = min((name for name in seconds if name.startswith("peer")), key=seconds.get)
    title, network, peak_fraction = f"`{job['title']}`", "", ""
    if job["name"] in MAML_METHODS:
        title += f" ({fastest_peer.removeprefix('peer ')})"
    if job["network"]:
        network = f"{job['network']}, {job['size']}"
        flops = count_forward_flops(job["network"], job["size"]) * count_forward_passes(job)
        peak_fraction = f"{flops / seconds['ours'] / peak_flops:.0%}"
    return [
        *(title, network, *format_comparison("ours", fastest_peer), peak_fraction),
        *format_comparison("default", "tuned"),
        *(f"{gigabytes[name]:.1f}" for name in ("ours", fastest_peer)),
    ]


def list_jobs(options):
    """Returns the requested jobs. A title is a name, then shots or `again` after a colon."""
    candidates = [
        (title, *network.split(":"))
        for network in options.networks.split(",")
        for title in NETWORK_JOBS
    ]
    candidates += [(title, "", "32") for title in OTHER_JOBS]
    jobs = []
    for title, network, size in candidates:
        if any(fnmatch.fnmatch(title, pattern) for pattern in options.jobs.split(",")):
            name, _, suffix = title.partition(":")
            job = {"title": title, "name": name, "network": network, "size": int(size)}
            job |= {"shots": int(suffix) if suffix.isdigit() else 5, "is_cached": suffix == "again"}
            jobs.append(job)
    return jobs


def parse_options():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("cifar", help="CIFAR-100, with one directory per class")
    parser.add_argument("--peer", required=True, help="the Python interpreter of the peers")
    parser.add_argument("--jobs", default="*", help="patterns, such as 'gp_*:1,proto'")
    parser.add_argument("--networks", default="conv4:32,conv4:84,resnet12:32,resnet12:84")
    parser.add_argument("--maml_libraries", default="torchmeta,higher", help="the fastest is shown")
    parser.add_argument("--tasks", type=int, default=4, help="episodes per MAML update")
    parser.add_argument("--repeats", type=int, default=1, help="processes per implementation")
    parser.add_argument("--untuned", dest="tuned", action="store_false", help="time only float32")
    return parser.parse_args()


def main():
    options = parse_options()
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # To kill suspended processes too.
    with tempfile.TemporaryDirectory() as temp_directory:
        photo_directory = Path(temp_directory, "photos")
        common = {"cifar": options.cifar, "photos": str(photo_directory), "tasks": options.tasks}
        common["temp_directory"] = temp_directory
        peak_flops = 1 / run_interleaved((OUR_COMMAND, common | {"name": "peak"}))[0]["seconds"]
        print(f"The peak is {peak_flops / 1e9:.0f} GFLOP/s, in the fastest float32 convolution.\n")
        print("|", " | ".join(COLUMNS), "|\n" + "|---" * len(COLUMNS) + "|", flush=True)
        for job in list_jobs(options):
            job |= common
            if job["name"] == "jpegs" and not photo_directory.exists():
                write_photos(options.cifar, photo_directory)
            if job["network"] and not Path(temp_directory, f"base{job['size']}.npy").exists():
                run_interleaved((OUR_COMMAND, job | {"name": "arrays"}))
            row = format_row(job, *measure_job(job, options), peak_flops)
            print("|", " | ".join(row), "|", flush=True)


if __name__ == "__main__":
    main()
