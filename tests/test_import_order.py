"""Importing TensorFlow before plml_tf must not silently disable oneDNN."""

import sys
import types

import pytest

import plml_tf
from tests.support import run_python

pytestmark = pytest.mark.skipif(sys.platform == "darwin", reason="TensorFlow has no oneDNN there.")


def test_import_after_tensorflow_without_onednn_warns_with_the_remedy():
    # The variable reproduces, on any CPU, TensorFlow's default on one without AVX-512.
    script = (
        "import os; os.environ['TF_ENABLE_ONEDNN_OPTS'] = '0'; import tensorflow; "
        "del os.environ['TF_ENABLE_ONEDNN_OPTS']; import plml_tf"
    )
    result = run_python("-c", script)
    assert result.returncode == 0, result.stderr
    assert "RuntimeWarning: TensorFlow was imported before plml_tf" in result.stderr
    assert "TF_ENABLE_ONEDNN_OPTS=1" in result.stderr


@pytest.mark.parametrize("is_user_choice", [False, True])
def test_import_is_silent_if_onednn_is_enabled_or_deliberately_disabled(
    monkeypatch, recwarn, is_user_choice
):
    port = types.SimpleNamespace(IsMklEnabled=lambda: not is_user_choice)
    monkeypatch.setitem(sys.modules, "tensorflow.python.util._pywrap_util_port", port)
    monkeypatch.setenv("TF_ENABLE_ONEDNN_OPTS", "0")
    if not is_user_choice:
        monkeypatch.delenv("TF_ENABLE_ONEDNN_OPTS")
    plml_tf._warn_if_too_late_for_onednn()
    assert not recwarn
