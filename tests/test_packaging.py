import shutil
import zipfile

from plml_tf.utils import files
from tests.support import ROOT, run_python


def test_wheel_runs_the_demo_outside_the_checkout(tmp_path):
    source, site = tmp_path / "source", tmp_path / "site"
    for directory in ("plml_tf", "configs"):
        shutil.copytree(
            ROOT / directory, source / directory, ignore=shutil.ignore_patterns("__py*")
        )
    for file in ("README.md", "pyproject.toml", "requirements.txt", "setup.py"):
        shutil.copy(ROOT / file, source)
    build_script = "from setuptools import build_meta; build_meta.build_wheel('..')"
    build_result = run_python("-c", build_script, python_path="", cwd=source)
    assert build_result.returncode == 0, build_result.stderr

    with zipfile.ZipFile(next(tmp_path.glob("*.whl"))) as wheel:
        wheel.extractall(site)
    expected_files = {path.relative_to(source) for path in source.glob("plml_tf/**/*")}
    assert expected_files <= {path.relative_to(site) for path in site.rglob("*")}

    overrides = ["pretrain.steps=10", "meta.steps=5", "eval.episodes=10", "validate_every=0"]
    flags = ["--config=demo", "--workdir=run", *(f"--config.{setting}" for setting in overrides)]
    result = run_python("-m", "plml_tf.main", *flags, python_path=site, cwd=tmp_path)
    assert result.returncode == 0, result.stderr
    assert "synthetic" in result.stderr
    assert len(files.read_json(tmp_path / "run/results.json")["few_shot"]) == 12
