"""The interface of a frozen backbone, and its implementation on ONNX Runtime."""

import functools
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any, NamedTuple

import loky
import numpy as np

from plml_tf.data.array_cache import compute_hash
from plml_tf.embedding.onnx_runtime import create_onnx_session


class Encoder(NamedTuple):
    """A frozen backbone in one runtime.

    Attributes:
        digest: It identifies the weights and the arithmetic, and names the cache of the features.
        embed: Maps uint8 views `[n, size, size, 3]`, n > 0, to float32 features `[n, width]`.
    """

    digest: str
    width: int
    embed: Callable[[np.ndarray], np.ndarray]


def create_onnx_encoder(model: bytes, width: int) -> Encoder:
    """Wraps the output of `convert_dinov2`. An image's features do not depend on its batch."""
    num_cores = loky.cpu_count()

    @functools.cache
    def get_session(num_threads: int) -> Any:
        return create_onnx_session(model, num_threads)

    def embed(views: np.ndarray) -> np.ndarray:
        # One view per core has the highest throughput, and all cores per view the lowest latency.
        num_threads = num_cores if 2 * len(views) <= num_cores else 1
        session = get_session(num_threads)
        with ThreadPoolExecutor(num_cores // num_threads) as executor:
            outputs = executor.map(lambda view: session.run(None, {"images": view[None]}), views)
            return np.concatenate([features for [features] in outputs])

    return Encoder(compute_hash(model).hex(), width, embed)
