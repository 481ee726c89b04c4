"""Resolves a run's cluster of workers from TF_CONFIG or Slurm."""

import os
import re
import subprocess
import sys

import tensorflow as tf

from plml_tf.distribute import port_filter, watchdog
from plml_tf.errors import UserError
from plml_tf.utils import hardware

type Resolver = tf.distribute.cluster_resolver.ClusterResolver


def find_cluster() -> Resolver | None:
    """Returns the resolver that the environment describes, or None for a single worker."""
    if os.environ.get("TF_CONFIG"):
        try:
            resolver = tf.distribute.cluster_resolver.TFConfigClusterResolver()
            if len(_get_worker_addresses(resolver)) < 2:
                return None
            _get_local_address(resolver)
            if not all(
                re.fullmatch(r".+:\d+", address) for address in _get_worker_addresses(resolver)
            ):
                raise ValueError("an address is not HOST:PORT")
        except (ValueError, TypeError, AttributeError) as error:
            raise UserError(f"TF_CONFIG does not describe a cluster and a task: {error}") from error
        return resolver
    num_tasks = int(os.environ.get("SLURM_STEP_NUM_TASKS", 1))
    return _create_slurm_resolver(num_tasks) if num_tasks > 1 else None


def select_cluster(distribute: str) -> Resolver | None:
    """Returns the cluster to join under the setting `distribute`, or None for one worker."""
    resolver = find_cluster() if distribute in ("auto", "multi_worker") else None
    if resolver and distribute == "auto":
        raise UserError(
            f"TF_CONFIG or the Slurm step describes {len(_get_worker_addresses(resolver))} "
            "workers, and "
            "joining them opens a network port. Set --config.distribute=multi_worker to train one "
            "run on all of them, or --config.distribute=local for a separate run in each."
        )
    return resolver


def is_chief(distribute: str) -> bool:
    resolver = select_cluster(distribute)
    return resolver is None or _get_local_address(resolver) == _get_worker_addresses(resolver)[0]


def restrict_to_peers(resolver: Resolver) -> None:
    """Makes this worker's port accept only the cluster's hosts."""
    hosts = {address.rpartition(":")[0].strip("[]") for address in _get_worker_addresses(resolver)}
    port_filter.restrict_port(
        int(_get_local_address(resolver).rpartition(":")[2]), tuple(sorted(hosts))
    )


def _create_slurm_resolver(num_tasks: int) -> Resolver:
    # Two jobs on one node must not use the same ports. These are below the ephemeral range.
    port = 20_000 + 16 * (int(os.environ.get("SLURM_JOB_ID", 0)) % 750)
    # Only its addresses are used. It requires nonzero GPU counts, but Slurm assigns the GPUs.
    slurm = tf.distribute.cluster_resolver.SlurmClusterResolver(
        port_base=port, gpus_per_node=num_tasks, gpus_per_task=1, auto_set_gpu=False
    )
    addresses = slurm.cluster_spec()
    # The resolver sorts hosts as text, so its rank, SLURM_PROCID, may index another host's address.
    local_address = f"{os.environ['SLURMD_NODENAME']}:{port + int(os.environ['SLURM_LOCALID'])}"
    return tf.distribute.cluster_resolver.SimpleClusterResolver(
        addresses,
        task_type=slurm.task_type,
        task_id=addresses.job_tasks("worker").index(local_address),
        num_accelerators={"GPU": hardware.count_gpus()},
    )


def _get_worker_addresses(resolver: Resolver) -> list[str]:
    """Returns every worker's HOST:PORT, the chief's first."""
    jobs = resolver.cluster_spec().as_dict()
    return [*jobs.get("chief", []), *jobs.get("worker", [])]


def _get_local_address(resolver: Resolver) -> str:
    if resolver.task_type not in ("chief", "worker"):
        raise ValueError(f"the task's type is {resolver.task_type!r}, not 'chief' or 'worker'")
    return resolver.cluster_spec().task_address(resolver.task_type, resolver.task_id)


def start_watchdog(resolver: Resolver, join_timeout: int) -> subprocess.Popen[bytes]:
    """Starts the watchdog process. The chief monitors the other workers, and they monitor it."""
    chief, *non_chiefs = _get_worker_addresses(resolver)
    peers = non_chiefs if _get_local_address(resolver) == chief else [chief]
    command = [sys.executable, "-I", watchdog.__file__, str(os.getpid()), str(join_timeout)]
    return subprocess.Popen([*command, *peers], stdin=subprocess.PIPE)
