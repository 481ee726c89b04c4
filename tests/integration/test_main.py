"""The command line, run as a subprocess."""

import pytest

from tests.support import create_tiny_flags, run_python

MAIN = ("-m", "plml_tf.main")
MAIN_WITHOUT_TENSORFLOW = (
    "-c",
    "import runpy, sys; sys.modules['tensorflow'] = None; "
    "runpy.run_module('plml_tf.main', run_name='__main__')",
)


def test_help_does_not_import_tensorflow():
    result = run_python(*MAIN_WITHOUT_TENSORFLOW, "--config=plml:fc100", "--help")
    assert result.returncode == 0
    assert "--workdir" in result.stdout
    assert "--config.data.benchmark='fc100'" in result.stdout


def assert_one_message(result, message):
    assert result.returncode == 1
    (line,) = result.stderr.splitlines()
    assert message in line


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--config=demo", "--config and --workdir are both required"),
        ("--config=demo --wrkdir=x", "no flag --wrkdir. Did you mean --workdir?"),
        ("--config=demo --workdir=x --config.meta.step=1", "Did you mean --config.meta.steps?"),
        ("--config=demo --workdir=x --config.meta.steps=many", "meta.steps=many"),
        ("--config=demo --workdir=x --config.meta.steps=-1", "meta.steps is -1"),
        ("--config=demo --workdir=x --config.eval.shots=one", "eval.shots"),
        ("--config=demo --workdir=x --config.precision=half", "one of: auto, float32, bfloat16"),
        ("--config=demo --workdir=x --config.eval.queries=2000", "the limit is 10000"),
        ("--config=demo --workdir=x --config.data.image_size=2000", "from 16 to 1024"),
        ("--config=demo --workdir=x stray", "'stray' is not a flag"),
        ("--config=demo:quick --workdir=x", "takes nothing after a colon"),
        ("--config=plm --workdir=x", "neither a file nor a recipe"),
        ("--config=plml:cifar --workdir=x", "one benchmark (cifar_fs, fc100, cub"),
        ("--config=plml --workdir=x", "data.path is ''"),
    ],
)
def test_main_rejects_invalid_flags_without_importing_tensorflow(flags, message, tmp_path):
    assert_one_message(run_python(*MAIN_WITHOUT_TENSORFLOW, *flags.split(), cwd=tmp_path), message)


def test_main_reports_a_missing_path_in_one_line(tmp_path):
    result = run_python(
        *MAIN, *create_tiny_flags(tmp_path / "missing"), f"--workdir={tmp_path}/run"
    )
    assert_one_message(result, "missing does not exist")
