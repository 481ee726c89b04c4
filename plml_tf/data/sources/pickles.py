"""Loads pickles of arrays and plain containers, without importing or running what they name."""

import collections
import pickle
from pathlib import Path
from typing import Any

import numpy as np

from plml_tf.errors import UserError


def load_pickle(path: Path) -> Any:
    """Loads `path`. Python 2 strings are returned as bytes, because they may be encoded images."""
    with path.open("rb") as file:
        try:
            return _Unpickler(file, encoding="bytes").load()
        except Exception as error:  # Invalid bytes can raise any error type.
            raise UserError(
                f"{path} is not a pickle of arrays and plain containers: {error}. If it is a "
                "failed download, fetch it again."
            ) from error


def _create_dtype(description: Any, *_: object) -> np.dtype:
    dtype = np.dtype(description, copy=True)
    if dtype.kind not in "biufSU":
        raise pickle.UnpicklingError(f"it holds an array of {dtype}")
    return dtype


# These replace NumPy's constructors, which would interpret raw bytes as object pointers.
_ALLOWED_GLOBALS: dict[str, Any] = {
    "numpy.ndarray": None,
    "numpy.dtype": _create_dtype,
    "numpy.core.multiarray._reconstruct": lambda *_: np.empty(0, np.uint8),
    "numpy.core.multiarray.scalar": lambda dtype, data: np.frombuffer(data, dtype)[0],
    "numpy.core.numeric._frombuffer": lambda data, dtype, shape, order: np.frombuffer(
        data, dtype
    ).reshape(shape, order=order),
    "_codecs.encode": lambda text, _: text.encode("latin-1"),
    "collections.OrderedDict": dict,
    "collections.defaultdict": collections.defaultdict,
    "builtins.list": list,
    "builtins.set": set,
}


class _Unpickler(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> Any:
        canonical_module = module.replace("numpy._core", "numpy.core").replace(
            "__builtin__", "builtins"
        )
        if f"{canonical_module}.{name}" not in _ALLOWED_GLOBALS:
            raise pickle.UnpicklingError(f"it names {module}.{name}")
        return _ALLOWED_GLOBALS[f"{canonical_module}.{name}"]
