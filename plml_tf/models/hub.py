"""Imports the optional KerasHub dependency, and resolves presets to local files."""

from pathlib import Path
from types import ModuleType

from plml_tf.errors import UserError

_HUGGING_FACE_SCHEME = "hf://"
_WEIGHT_PATTERNS = ["model*.safetensors", "model*.weights.h5"]


def import_keras_hub(reason: str, alternative: str) -> ModuleType:
    """Returns the `keras_hub` module, or raises `UserError` if it is not installed.

    Args:
        reason: The error message's first sentence: which setting requires KerasHub.
        alternative: Its last sentence: how to run without KerasHub.
    """
    try:
        import keras_hub  # Deferred, because the import takes a second.
    except ImportError:
        raise UserError(
            f"{reason} Presets need the extra `pretrained`: in the checkout, run "
            f"pip install '.[pretrained]'. {alternative}"
        ) from None
    return keras_hub


def resolve_preset(name: str) -> str:
    """Returns the local directory of `hf://OWNER/MODEL[@REVISION]`, and any other `name` unchanged.

    KerasHub cannot pin a revision, and queries the hub for every file even if it is cached. This
    function makes no request once the cache holds the weights.
    """
    if not name.startswith(_HUGGING_FACE_SCHEME):
        return name
    from huggingface_hub import snapshot_download

    repository, _, revision = name.removeprefix(_HUGGING_FACE_SCHEME).partition("@")

    def fetch_snapshot(local_files_only: bool) -> str:
        return snapshot_download(
            repository,
            revision=revision or None,
            allow_patterns=["*.json", "*.txt", *_WEIGHT_PATTERNS],
            local_files_only=local_files_only,
        )

    try:
        directory = fetch_snapshot(local_files_only=True)
        if any(any(Path(directory).glob(pattern)) for pattern in _WEIGHT_PATTERNS):
            return directory
    except FileNotFoundError:
        pass
    return fetch_snapshot(local_files_only=False)
