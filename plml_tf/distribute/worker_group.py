"""Collective operations among a run's workers, and sharding of work that needs no gradients.

Every worker runs the same program, and must call these operations in the same order.
"""

import contextlib
import functools
import itertools
import pickle
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import numpy as np
import tensorflow as tf

from plml_tf.errors import UserError

# Jobs per device between all-gathers: a trade-off between memory and communication overhead.
_JOBS_PER_EXCHANGE = 32


class WorkerGroup:
    """The worker processes of a strategy or, without one, this process alone.

    Attributes:
        devices: This worker's devices. A single replica has None, for TensorFlow's own placement.
        rank: This worker's index. The chief's is 0.
    """

    def __init__(self, strategy: tf.distribute.Strategy | None = None) -> None:
        self.devices: Sequence[str | None] = [None]
        self.num_workers, self.rank = 1, 0
        if strategy is None or strategy.num_replicas_in_sync == 1:
            return
        self.devices = strategy.extended.worker_devices
        self.num_workers = strategy.num_replicas_in_sync // len(self.devices)
        replica_ids = strategy.experimental_distribute_values_from_function(
            lambda context: context.replica_id_in_sync_group
        )
        self.rank = int(strategy.experimental_local_results(replica_ids)[0]) // len(self.devices)
        self._reduce_sum = tf.function(
            lambda value: strategy.reduce("SUM", strategy.run(tf.identity, [value]), None),
            input_signature=[tf.TensorSpec([], tf.float32)],
            autograph=False,
        )
        self._all_gather_words = tf.function(
            lambda words: strategy.gather(strategy.run(tf.identity, [words]), 0),
            input_signature=[tf.TensorSpec([None], tf.int64)],
            autograph=False,
        )

    @property
    def replica_devices(self) -> dict[int, str | None]:
        """This worker's devices by their global replica IDs."""
        return dict(enumerate(self.devices, self.rank * len(self.devices)))

    def reduce_any(self, flag: bool) -> bool:
        """Returns whether `flag` is true on any worker. It is cheap enough to call every step."""
        return flag if self.num_workers == 1 else bool(self._reduce_sum(float(flag)) > 0)

    def all_gather[Result](self, value: Result) -> list[Result]:
        """Returns every worker's picklable `value`, ordered by rank."""
        if self.num_workers == 1:
            return [value]
        # Workers already run any graph that a peer sends, so unpickling adds no new trust.
        payload = pickle.dumps((self.rank, value))
        padding = bytes(-len(payload) % np.dtype(np.int64).itemsize)
        words = np.frombuffer(payload + padding, np.int64)
        # One length-prefixed message per replica.
        remaining = self._all_gather_words(np.hstack([len(words), words])).numpy()
        values_by_rank: dict[int, Result] = {}
        while len(remaining):
            message, remaining = np.split(remaining[1:], [remaining[0]])
            rank, peer_value = pickle.loads(message.tobytes())
            values_by_rank[rank] = peer_value
        return [values_by_rank[rank] for rank in range(self.num_workers)]

    def run_on_chief[Result](self, action: Callable[[], Result]) -> Result:
        """Runs `action` on the chief only. Every worker returns its result or raises its error.

        All access to a work directory goes through it, so the other workers need not mount one.
        """
        if self.num_workers == 1:
            return action()
        result: Any = None
        if self.rank == 0:
            # The other workers are blocked below, so a collective within `action` must be local.
            num_workers, self.num_workers = self.num_workers, 1
            try:
                result = action()
            except (UserError, OSError) as error:
                result = UserError(str(error))
            finally:
                self.num_workers = num_workers
        result = self.all_gather(result)[0]
        if isinstance(result, UserError):
            raise result
        return result

    def map_jobs[Job, Result](
        self, function: Callable[[Job, str | None], Result], jobs: Sequence[Job]
    ) -> Iterator[Result]:
        """Yields `function(job, device)` for each job in order. Each job runs on one replica."""
        num_shards = self.num_workers * len(self.devices)
        if num_shards == 1:
            yield from (function(job, None) for job in jobs)
            return
        with ThreadPoolExecutor(len(self.devices)) as executor:
            for chunk in itertools.batched(jobs, num_shards * _JOBS_PER_EXCHANGE, strict=False):
                futures = [
                    executor.submit(_run_sequentially, function, chunk[index::num_shards], device)
                    for index, device in self.replica_devices.items()
                ]
                results_by_worker = self.all_gather([future.result() for future in futures])
                shards = [shard for results in results_by_worker for shard in results]
                for index in range(len(chunk)):
                    yield shards[index % num_shards][index // num_shards]


LOCAL_GROUP = WorkerGroup()


@functools.cache
def get_worker_group(strategy: tf.distribute.Strategy) -> WorkerGroup:
    """Returns the one group of `strategy`, so that its collectives are traced once."""
    return WorkerGroup(strategy)


def _run_sequentially[Result](
    function: Callable[..., Result], jobs: Sequence[Any], device: Any
) -> list[Result]:
    return [function(job, device) for job in jobs]


class PerDeviceFunction:
    """A function of arrays, traced once per device so that each trace reads its local weights."""

    def __init__(
        self,
        function: Callable[..., Any],
        worker_group: WorkerGroup = LOCAL_GROUP,
        use_xla: bool = False,
    ) -> None:
        self._function, self._worker_group, self._use_xla = function, worker_group, use_xla
        self._traces: dict[Any, Callable[..., Any]] = {}

    def map[Job](
        self,
        signature: Sequence[tf.TensorSpec],
        get_arguments: Callable[[Job], Sequence[np.ndarray]],
        jobs: Sequence[Job],
    ) -> Iterator[Any]:
        """Yields the function's results on `get_arguments(job)` for each job, as NumPy arrays."""
        traces = {
            device: self._get_concrete_function(device, tuple(signature))
            for device in self._worker_group.devices
        }

        def run_job(job: Job, device: str | None) -> Any:
            arguments = map(tf.constant, get_arguments(job))
            return tf.nest.map_structure(np.array, traces[device](*arguments))

        return self._worker_group.map_jobs(run_job, jobs)

    def _get_concrete_function(
        self, device: str | None, signature: tuple[tf.TensorSpec, ...]
    ) -> Any:
        def run_on_device(*tensors: tf.Tensor) -> Any:
            with tf.device(device) if device else contextlib.nullcontext():
                return self._function(*tensors)

        if (device, signature) not in self._traces:
            # XLA cannot read a frozen backbone's weights from another device.
            use_xla = self._use_xla and not device
            function = tf.function(run_on_device, jit_compile=use_xla, autograph=False)
            self._traces[device, signature] = function.get_concrete_function(*signature)
        return self._traces[device, signature]
