"""Reports a running stage on a progress bar and to TensorBoard."""

import time
from pathlib import Path

import numpy as np
import tensorflow as tf
from tensorboard.plugins.scalar.summary_v2 import scalar_pb

from plml_tf.errors import UserError
from plml_tf.training.method import Batch, Metrics, filter_images
from plml_tf.training.train_step import IMAGE_COUNT
from plml_tf.utils.progress import create_progress_bar


class MetricLogger:
    """Buffers each step's metrics and reads them only in `flush`, since reading stalls a GPU.

    With `log_directory=None`, it writes no events.
    """

    def __init__(
        self, stage: str, log_directory: Path | None, start_step: int, num_steps: int
    ) -> None:
        self._stage = stage
        self._writer = tf.summary.create_noop_writer()
        if log_directory:
            self._writer = tf.summary.create_file_writer(str(log_directory), max_queue=0)
        self._progress_bar = create_progress_bar(stage, num_steps, "step", initial=start_step)
        self._postfix: dict[str, str] = {}
        self._pending_metrics: list[Metrics] = []
        self._interval_start_time = time.perf_counter()

    def record_metrics(self, metrics: Metrics, num_steps: int) -> None:
        """Buffers the metrics of `num_steps` steps: scalars for one step, or `[num_steps]`."""
        self._pending_metrics.append(metrics)
        self._progress_bar.update(num_steps)

    def flush(self, step: int, learning_rate: float) -> None:
        """Logs the means since the last flush. Raises `UserError` if a loss is not finite."""
        if not self._pending_metrics:
            return
        series = {
            name: np.hstack([metrics[name] for metrics in self._pending_metrics if name in metrics])
            for name in self._pending_metrics[-1]
        }
        image_count = series.pop(IMAGE_COUNT).sum()
        is_finite = np.isfinite(series["loss/total"])
        if not is_finite.all():
            first_step = step - len(is_finite) + 1
            raise create_divergence_error(self._stage, first_step + int(is_finite.argmin()))
        series = {name: values[~np.isnan(values)] for name, values in series.items()}
        scalars = {name: values.mean() for name, values in series.items() if len(values)}
        elapsed_seconds = time.perf_counter() - self._interval_start_time
        scalars["learning_rate"] = learning_rate
        scalars["images_per_second"] = image_count / elapsed_seconds
        self._log_scalars(step, scalars, loss=f"{scalars['loss/total']:.3f}")
        self._pending_metrics = []

    def log_validation(self, step: int, accuracy: float) -> None:
        self._log_scalars(step, {"accuracy/validation": accuracy}, validation=f"{accuracy:.1f}%")

    def log_images(self, step: int, batch: Batch) -> None:
        with self._writer.as_default(step):
            for name, views in filter_images(batch).items():
                if views.dtype == tf.uint8:  # Other dtypes are a frozen backbone's features.
                    tf.summary.image(name, _create_image_grid(views.numpy())[None])

    def close(self) -> None:
        self._progress_bar.close()
        self._writer.close()

    def _log_scalars(self, step: int, scalars: dict[str, float], **postfix: str) -> None:
        # One event holds all scalars, since each call of `tf.summary.scalar` takes nearly 1 ms.
        summary = b"".join(scalar_pb(*item).SerializeToString() for item in scalars.items())
        with self._writer.as_default(step):
            tf.summary.experimental.write_raw_pb(summary)
        self._postfix.update(postfix)
        self._progress_bar.set_postfix(self._postfix, refresh=False)
        self._interval_start_time = time.perf_counter()


def create_divergence_error(stage: str, step: int) -> UserError:
    section = stage.partition("-")[0]  # The suffix names a cross-validation fold.
    return UserError(
        f"Training diverged (NaN or infinity) at {stage} step {step}. The last finite checkpoint, "
        f"if any, is kept. Lower {section}.learning_rate and use a new --workdir."
    )


def _create_image_grid(images: np.ndarray) -> np.ndarray:
    """Tiles the first 32 images of a batch, or the first episode with one class per row."""
    if images.ndim == 4:
        column_count = min(len(images), 8)
        row_count = min(len(images) // column_count, 4)
        grid_shape = (row_count, column_count, *images.shape[1:])
        grid = images[: row_count * column_count].reshape(grid_shape)
    else:
        grid = images.reshape(-1, *images.shape[-5:])[0]
    return np.vstack([np.hstack(row) for row in grid])
