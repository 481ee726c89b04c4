"""The work directory: its paths, its lock, and the check that it belongs to this run."""

import contextlib
import copy
import json
import logging
import os
import socket
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import filelock
import numpy as np
from ml_collections import ConfigDict

from plml_tf.data.sources.reader_options import READER_CHOICES
from plml_tf.distribute.worker_group import LOCAL_GROUP, WorkerGroup
from plml_tf.errors import UserError
from plml_tf.experiment.migrations import FORMAT_VERSION, migrate_record
from plml_tf.settings.defaults import FROM_SCRATCH_IMAGE_SIZES, LEGACY_RULES, STAGES, flatten_dict
from plml_tf.training.checkpoints import Arrays, load_checkpoint, save_checkpoint
from plml_tf.utils import files, locks
from plml_tf.utils.outputs import OverwritePolicy, check_output

# These may differ between a run's workers. `data_digest` identifies the data instead of its path.
_LOCAL_SETTINGS = ("data.path", "data.unlabeled_path", "data.cache_dir", "worker_timeout")
# Prefixes of settings that do not affect the trained weights. The top-level `validate_every` is
# compared through each stage's resolved copy.
_RESUME_IGNORED_SETTINGS = (
    "eval.",
    "chosen",
    "checkpoint_every",
    "distribute",
    "jit_compile",
    "input_pipeline",
    "deterministic",
    "validate_every",
    "pretrained_from",
    "data.skip_unreadable",
    *(f"data.{option}" for option in READER_CHOICES),  # `data_digest` covers their effect.
    *_LOCAL_SETTINGS,
)
_DIGEST_MESSAGES = {
    "data_digest": "the images or their classes have changed",
    "backbone_digest": "the pretrained weights differ",
}

_log = logging.getLogger(__name__)


class Workdir:
    """The files of one run.

    A record is the content of config.json: the resolved config, the digests of the inputs, and
    `chosen`, which lists the stage settings that the user set explicitly.

    Args:
        overwrite: Outputs may be replaced even if the user has edited them.
        worker_group: Only its chief accesses the files, so the other workers need not see them.
    """

    def __init__(
        self, root: Path, overwrite: bool = False, worker_group: WorkerGroup = LOCAL_GROUP
    ) -> None:
        if root.exists() and not root.is_dir():
            raise UserError(f"The work directory {root} is a file.")
        self.root, self._worker_group = root, worker_group
        self.overwrite_policy = (
            OverwritePolicy.OVERWRITE if overwrite else OverwritePolicy.BACK_UP_UNRECORDED
        )
        self.config = root / "config.json"
        self.results = root / "results.json"
        self.episode_scores = root / "episode_scores.csv"
        self.report = root / "report.html"
        self.pseudo_label_table = root / "pseudo_labels.csv"
        self.suspect_label_table = root / "suspect_labels.csv"
        self.output_files = (
            *(self.results, self.episode_scores, self.report),
            *(self.pseudo_label_table, self.suspect_label_table),
        )
        self.export = root / "export"
        self.events = root / "tensorboard"
        self._checkpoints = root / "checkpoints"
        self.pseudo_labels = self._checkpoints / "pseudo_labels.npz"

    def open_other(self, path: str) -> Workdir:
        """Returns the work directory at `path`, for reading by the same workers."""
        return Workdir(Path(path).expanduser(), worker_group=self._worker_group)

    def get_checkpoint_path(self, stage: str) -> Path:
        """Returns the path of the full training state of a stage in progress."""
        return self._checkpoints / f"{stage}-latest.npz"

    def get_weights_path(self, stage: str) -> Path:
        """Returns the path of the final weights of a finished stage."""
        return self._checkpoints / f"{stage}-final.npz"

    def has_finished(self, stage: str) -> bool:
        return self._worker_group.run_on_chief(self.get_weights_path(stage).exists)

    def load_arrays(self, path: Path) -> Arrays:
        """Returns the chief's arrays at `path` to every worker, or `{}` if there is no file."""
        return load_checkpoint(path, self._worker_group)

    def save_arrays(self, path: Path, arrays: Arrays) -> None:
        save_checkpoint(path, arrays, self._worker_group)

    def copy_weights(self, stage: str, source: Workdir) -> None:
        weights = source.load_arrays(source.get_weights_path(stage))
        self.save_arrays(self.get_weights_path(stage), weights)

    def remove_stale_checkpoints(self, subset_name: str, store_indices: np.ndarray) -> None:
        """Deletes a subset's checkpoints unless they are known to be trained on `store_indices`.

        Folds depend on near-duplicate groups, which can differ between releases and machines. A
        checkpoint of another split has trained on images that are now held out.
        """
        indices_path = self._checkpoints / f"{subset_name}-images.npz"
        if np.array_equal(self.load_arrays(indices_path).get("rows", []), store_indices):
            return

        def remove_checkpoints() -> None:
            for stage in STAGES:
                self.get_checkpoint_path(f"{stage}-{subset_name}").unlink(missing_ok=True)
                self.get_weights_path(f"{stage}-{subset_name}").unlink(missing_ok=True)

        self._worker_group.run_on_chief(remove_checkpoints)
        self.save_arrays(indices_path, {"rows": store_indices})

    def check_outputs(self, *paths: Path) -> None:
        """Raises `UserError` if `overwrite_policy` forbids replacing one of the outputs `paths`."""

        def check_paths() -> None:
            for path in paths:
                check_output(path, self.overwrite_policy, is_directory=path == self.export)

        self._worker_group.run_on_chief(check_paths)

    def inherit_settings(self, config: ConfigDict) -> ConfigDict:
        """Returns `config` with the saved values of automatic settings that vary between runs.

        Those depend on the release or on the machine. They come from this work directory or, if
        it is new, from that of `pretrained_from`.
        """
        record = self._load_record()
        if record is None and config.pretrained_from:
            record = self.open_other(config.pretrained_from)._load_record()
        if record is None:
            return config
        config, saved = copy.deepcopy(config), record["data"]
        config.data.rules_version = config.data.rules_version or saved["rules_version"]
        if config.data.rules_version == LEGACY_RULES and not config.data.benchmark:
            _log.warning(
                "This run continues under data.rules_version=%d, which keeps only the central "
                "square of each image. A run in a new work directory reads whole images.",
                LEGACY_RULES,
            )
        if config.backbone.runtime == "auto" and config.backbone.name == record["backbone"]["name"]:
            config.backbone.runtime = record["backbone"]["runtime"]
        is_from_scratch = "backbone_digest" not in record
        if is_from_scratch and saved["image_size"] in FROM_SCRATCH_IMAGE_SIZES.values():
            config.data.image_size = config.data.image_size or saved["image_size"]
        return config

    def read_stage_defaults(self) -> dict[str, dict[str, Any]]:
        """Returns each stage's `method` and resolved defaults, or `{}` for a new work directory."""
        record = self._load_record()
        if record is None:
            return {}
        return {
            stage: {
                name: value
                for name, value in record[stage].items()
                if name == "method" or f"{stage}.{name}" not in record["chosen"]
            }
            for stage in STAGES
        }

    @contextlib.contextmanager
    def acquire_lock(self, record: dict[str, Any]) -> Iterator[None]:
        """Locks the directory and saves `record`. Raises `UserError` if it holds another run."""
        chief_record, *worker_records = self._worker_group.all_gather(record)
        for worker_record in worker_records:
            if differences := _describe_differences(chief_record, worker_record, _LOCAL_SETTINGS):
                raise UserError(
                    f"The workers were given different runs: {differences}. For separate runs, "
                    "set --config.distribute=local."
                )
        with contextlib.ExitStack() as stack:
            self._worker_group.run_on_chief(
                lambda: stack.enter_context(self._acquire_file_lock(record))
            )
            yield

    @contextlib.contextmanager
    def _acquire_file_lock(self, record: dict[str, Any]) -> Iterator[None]:
        self.root.mkdir(parents=True, exist_ok=True)
        owner_path = self.root / ".owner"
        try:
            lock = locks.acquire_lock(self.root / ".lock", blocking=False)
        except filelock.Timeout:
            owner = owner_path.read_text() if owner_path.exists() else ""
            raise UserError(f"Another process{owner} is running in {self.root}.") from None
        with lock, contextlib.ExitStack() as stack:
            stack.callback(owner_path.unlink, missing_ok=True)
            owner_path.write_text(f" ({os.getpid()} on {socket.gethostname()})")
            outputs = [*self.output_files, self.export, self._checkpoints]
            if self.config.exists():
                self._require_resumable(record)
            elif existing := [path.name for path in outputs if path.exists()]:
                raise UserError(
                    f"--workdir={self.root} contains {existing[0]} but no config.json, so it "
                    "cannot be resumed. Use a new --workdir."
                )
            files.write_json(self.config, {"format_version": FORMAT_VERSION, **record})
            yield

    def require_pretraining_for(self, record: dict[str, Any]) -> None:
        """Raises `UserError` unless this directory holds the pretraining that `record` defines."""
        saved = self._load_record()
        if saved is None or not self.has_finished("pretrain"):
            raise UserError(f"pretrained_from={self.root} holds no finished pretraining.")
        ignored = (*_RESUME_IGNORED_SETTINGS, "meta.")
        if differences := _describe_differences(saved, record, ignored):
            raise UserError(
                f"Cannot use pretrained_from={self.root}: {differences}. The data, the seed and "
                "the pretraining settings must be the same."
            )

    def _require_resumable(self, record: dict[str, Any]) -> None:
        saved = self._read_record()
        if differences := _describe_differences(saved, record, _RESUME_IGNORED_SETTINGS):
            raise UserError(
                f"Cannot resume --workdir={self.root}: {differences}. Undo the change or use a new "
                "work directory, which reuses the decoded and embedded images."
            )

    def _load_record(self) -> dict[str, Any] | None:
        return self._worker_group.run_on_chief(
            lambda: self._read_record() if self.config.exists() else None
        )

    def _read_record(self) -> dict[str, Any]:
        try:
            record = files.read_json(self.config)
            version = record.pop("format_version")
        except ValueError, KeyError, TypeError, AttributeError:
            raise UserError(f"{self.config} is corrupt, or was not written by plml_tf.") from None
        if version not in range(1, FORMAT_VERSION + 1):
            raise UserError(
                f"{self.root} has format version {version}, and this plml_tf reads up to "
                f"version {FORMAT_VERSION}. Upgrade plml_tf."
            )
        return migrate_record(record, version)


def _describe_differences(
    saved_record: dict[str, Any], record: dict[str, Any], ignored_prefixes: tuple[str, ...]
) -> str:
    """Returns a clause for each setting that differs, or "" if none does."""
    # The JSON round trip converts tuples to lists, as in a saved record.
    saved, current = (flatten_dict(json.loads(json.dumps(r))) for r in (saved_record, record))
    return "; ".join(
        _DIGEST_MESSAGES.get(name)
        or f"{name}={current.get(name)!r} differs from the saved value {saved.get(name)!r}"
        for name in sorted(saved.keys() | current.keys())
        if saved.get(name) != current.get(name) and not name.startswith(ignored_prefixes)
    )
