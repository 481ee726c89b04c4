"""The manual's examples run, its generated parts are current, and its links resolve."""

import contextlib
import re
from unittest import mock

import numpy as np
import pytest

from plml_tf import experiment, meta
from plml_tf.errors import UserError
from plml_tf.heads.head import EXTRA_HEADS
from plml_tf.models.backbones import BACKBONES
from plml_tf.settings.reference import update_reference
from plml_tf.training.optimizers import OPTIMIZERS
from plml_tf.training.schedules import SCHEDULES
from tests.support import ROOT, create_tiny_config

# The plug-in that docs/extending.md has shown since format 2. Users' config files follow it.
RELEASED_PLUG_IN = ROOT / "tests/settings/plug_in_format_2.txt"


@pytest.fixture(autouse=True)
def _restore_registries():
    with contextlib.ExitStack() as stack:
        for registry in (BACKBONES, EXTRA_HEADS, meta.METHODS, OPTIMIZERS, SCHEDULES):
            stack.enter_context(mock.patch.dict(registry))
        yield


def read_first_example(page):
    text = (ROOT / "docs" / page).read_text(encoding="utf-8")
    return re.search(r"```python\n(.*?)```", text, re.DOTALL)[1]


def test_plug_in_examples_train_and_are_evaluated(image_directory, tmp_path):
    sources = {RELEASED_PLUG_IN.read_text(), read_first_example("extending.md")}
    for index, source in enumerate(sources):
        path = tmp_path / f"plug_in_{index}.py"
        path.write_text(source)
        config = create_tiny_config(image_directory, f"{path}:quick", meta__scale=5.0)
        rows = experiment.run(config, tmp_path / f"run_{index}")["few_shot"]
        assert [row.get("variant") for row in rows] == [None] * 12 + ["cosine"] * 4


def test_optimizer_example_trains_with_its_schedule(image_directory, tmp_path, no_export):
    path = tmp_path / "plug_in.py"
    path.write_text(read_first_example("settings.md"))
    overrides = {"meta.method": "none", "validate_every": 0, "eval.shots": (1,)}
    overrides |= {"eval.unlabeled": 0, "eval.dirichlet": 0.0}
    config = create_tiny_config(image_directory, f"{path}:quick", **overrides)
    optimizer = OPTIMIZERS["adamw"](0.1)
    OPTIMIZERS["adamw"] = lambda weight_decay: optimizer
    experiment.run(config, tmp_path / "run")
    assert int(optimizer.iterations) == config.pretrain.steps == 6
    np.testing.assert_allclose(optimizer.learning_rate, 1e-3 / 6, rtol=1e-5)


@pytest.mark.parametrize("name", ["optimizer", "schedule"])
def test_unregistered_name_is_rejected_before_training(image_directory, tmp_path, name):
    config = create_tiny_config(image_directory, **{f"meta.{name}": "mine"})
    with pytest.raises(UserError, match=f"meta.{name}.*mine"):
        experiment.run(config, tmp_path / "run")
    assert not list(tmp_path.rglob("*.npz"))


def test_settings_reference_matches_the_table():
    page = (ROOT / "docs/settings.md").read_text(encoding="utf-8")
    assert page == update_reference(page), "Run python -m plml_tf.settings.reference on the page."


def read_prose(path):
    """Returns the text of a Markdown file without its fenced code blocks."""
    return re.sub(r"```.*?```", "", path.read_text(encoding="utf-8"), flags=re.DOTALL)


def list_anchors(path):
    """Returns the anchors that GitHub generates for the headings of a Markdown file."""
    headings = re.findall(r"^#+ (.*)", read_prose(path), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


def test_relative_links_and_anchors_resolve():
    broken_links = []
    for page in [*ROOT.glob("*.md"), *ROOT.glob("docs/*.md")]:
        for link in re.findall(r"\]\((?!https?:)([^)\s]+)\)", read_prose(page)):
            name, _, anchor = link.partition("#")
            target = page.parent / name if name else page
            if not target.exists() or (anchor and anchor not in list_anchors(target)):
                broken_links.append(f"{page.name}: {link}")
    assert not broken_links, "\n".join(broken_links)
