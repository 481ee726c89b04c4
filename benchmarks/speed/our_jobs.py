"""Runs one job of `compare_peers` with this package."""

import tempfile
import timeit
from pathlib import Path

import numpy as np
import tensorflow as tf

from benchmarks.speed.timing import (
    PICKS,
    QUERIES,
    WAYS,
    StepTimer,
    parse_job,
    report_and_exit,
    time_once,
)
from plml_tf.data.datasets import LabeledDataset
from plml_tf.data.episodes import EpisodeShape, sample_episodes
from plml_tf.data.geometry import ResizeSpec
from plml_tf.data.sources.reader import open_source
from plml_tf.data.store import open_store
from plml_tf.distribute.strategy import create_device_config
from plml_tf.evaluation.few_shot import EvaluationProtocol, evaluate_heads
from plml_tf.evaluation.scoring import EpisodeScorer
from plml_tf.experiment.pipeline import prepare_task
from plml_tf.heads.inference_mode import InferenceMode
from plml_tf.heads.learner import Learner
from plml_tf.heads.picking import pick_all
from plml_tf.heads.prototypes import Prototypes
from plml_tf.meta import gp_maml
from plml_tf.models.backbones import BACKBONES
from plml_tf.settings.recipes import load_config
from plml_tf.training.metric_logger import MetricLogger


def create_temp_directory(job):
    return Path(tempfile.mkdtemp(dir=job.temp_directory))


def create_task(job, precision="float32", **settings):
    config = load_config("gp_maml:cifar_fs")
    settings |= {"data.path": job.cifar, "data.image_size": job.size, "backbone.name": job.network}
    config.update_from_flattened_dict(settings | {"validate_every": 0})
    return prepare_task(config, create_temp_directory(job), create_device_config(precision))


def write_arrays(job):
    """Saves the peers' images, as uint8 `[classes, images, size, size, 3]`."""
    split = create_task(job).split
    for name, dataset in (("base", split.training.labeled), ("novel", split.novel)):
        images = dataset.take(np.stack(dataset.get_class_indices()))
        np.save(Path(job.temp_directory, f"{name}{job.size}"), images)
    report_and_exit(0)


def time_convolution(job):
    """Reports the seconds per floating-point operation of a wide 3x3 convolution."""
    inputs, kernel = tf.random.normal([32, 32, 32, 128]), tf.random.normal([3, 3, 128, 128])
    convolve = tf.function(lambda inputs: tf.nn.conv2d(inputs, kernel, 1, "VALID"))
    flops = 2 * (32 * 30 * 30) * (3 * 3 * 128 * 128)
    report_and_exit(min(timeit.repeat(lambda: convolve(inputs), number=1, repeat=50)) / flops)


def pick_first_queries(logits, labels):
    is_picked = tf.range(logits.shape[0])[:, None] < PICKS
    return pick_all(logits, labels) * tf.cast(is_picked, tf.float32)


def time_training(job):
    settings = {"meta.method": job.name, "meta.shots": job.shots, "meta.pseudo_labels": False}
    if job.name == "flexmatch":
        settings = {"pretrain.method": "flexmatch", "pretrain.weak_view_apart": True}
        settings |= {"meta.method": "none", "data.labels_per_class": 20}
    elif job.name not in ("proto", "plml_ep"):
        settings["meta.episodes_per_step"] = job.tasks
    timer, record_metrics = StepTimer(), MetricLogger.record_metrics

    def record_and_tick(*arguments):
        record_metrics(*arguments)
        timer.tick()

    gp_maml.pick_adaptively = pick_first_queries
    MetricLogger.record_metrics = record_and_tick
    create_task(job, job.precision, **settings).train()


def time_image_evaluation(job):
    dataset = create_task(job).split.novel
    learner = Learner(BACKBONES[job.network]().embed, [Prototypes()], InferenceMode.INDUCTIVE)
    protocol = EvaluationProtocol(WAYS, [5], QUERIES, 0, 0, 1000, 0)
    time_once(lambda: evaluate_heads(learner, dataset, protocol, {}))


def time_feature_evaluation(job):
    features = np.random.default_rng(0).random((12_000, 64), np.float32)
    indices_by_class = dict(enumerate(np.arange(12_000).reshape(20, -1)))
    dataset = LabeledDataset.from_class_indices(features, indices_by_class)
    shape, scorer = EpisodeShape(WAYS, 5, QUERIES), EpisodeScorer(Prototypes(), WAYS, dataset)
    time_once(lambda: scorer(dataset, sample_episodes(dataset, shape, 10_000, 0)))


def time_loading(job):
    path, image_size = (job.cifar, 32) if job.name == "pngs" else (job.photos, 84)
    cache_directory = create_temp_directory(job)

    def read_all_images():
        images = open_store(open_source(path), ResizeSpec(image_size), cache_directory).images
        for start in range(0, len(images), 256):
            images[start : start + 256]

    if job.is_cached:
        read_all_images()
    time_once(read_all_images)


JOB_FUNCTIONS = {
    "arrays": write_arrays,
    "peak": time_convolution,
    "test_images": time_image_evaluation,
    "test_features": time_feature_evaluation,
    "pngs": time_loading,
    "jpegs": time_loading,
}

if __name__ == "__main__":
    requested_job = parse_job()
    JOB_FUNCTIONS.get(requested_job.name, time_training)(requested_job)
