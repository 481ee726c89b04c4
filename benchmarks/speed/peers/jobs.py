"""Runs one job of `compare_peers` with PyTorch."""

import importlib
import multiprocessing
import sys
import types

from benchmarks.speed.timing import parse_job

MODULES = {
    "flexmatch": "with_semilearn",
    **dict.fromkeys(("proto", "plml_ep", "test_images", "test_features"), "with_easyfsl"),
    **dict.fromkeys(("pngs", "jpegs"), "with_torchvision"),
}


def import_peer(job_name):
    for module_name in ("aim", "wandb"):  # semilearn imports these, and they are unused here.
        sys.modules[module_name] = types.ModuleType(module_name)
    return importlib.import_module(f"benchmarks.speed.peers.{MODULES.get(job_name, 'maml_family')}")


if __name__ == "__main__":
    multiprocessing.set_start_method("fork")  # Otherwise each loader imports PyTorch again.
    job = parse_job()
    job.device, job.num_workers = "cpu", 0
    import_peer(job.name).time_job(job)
