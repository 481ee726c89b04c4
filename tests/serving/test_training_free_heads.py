"""Tests of the training-free heads on a finished run and its export."""

import shutil

import numpy as np
import pytest
import tensorflow as tf

from plml_tf import FewShotClassifier, experiment
from plml_tf.errors import UserError
from plml_tf.heads.training_free import TRAINING_FREE_HEADS
from plml_tf.report.result_tables import format_results
from tests.support import create_tiny_config, generate_color_images

IMAGES = generate_color_images(3, 6)
SUPPORT, QUERY = np.vstack(IMAGES[:, :2]), np.vstack(IMAGES[:, 2:])
LABELS = np.arange(3).repeat(2)


def test_classifier_applies_a_head_that_the_export_lacks(finished_run, tmp_path):
    classifier = FewShotClassifier.load(finished_run / "export", "bd_cspn").fit(SUPPORT, LABELS)
    assert classifier.score(QUERY, np.arange(3).repeat(4)) == 1
    assert not classifier.calibrated
    with pytest.raises(UserError, match="transductive head cannot be saved"):
        classifier.save(tmp_path / "saved")
    with pytest.raises(UserError, match="takes neither"):
        classifier.fit(SUPPORT, LABELS, unlabeled=QUERY)
    with pytest.raises(UserError, match="must be one of: centered_prototypes"):
        FewShotClassifier.load(finished_run / "export", "tim")


def test_finished_run_scores_and_exports_extra_heads(image_directory, finished_run, tmp_path):
    workdir = shutil.copytree(finished_run, tmp_path / "run")
    config = create_tiny_config(
        image_directory, eval__extra_heads=tuple(TRAINING_FREE_HEADS), eval__shots=(1,)
    )
    results = experiment.run(config, workdir)
    flagged_heads = {row["head"] for row in results["few_shot"] if row.get("assumes_balance")}
    assert flagged_heads == {"bd_cspn", "pt_map"}
    assert "pt_map (assumes balance)" in format_results(results)
    assert "pt_map (assumes balance)" in (workdir / "report.html").read_text()
    model = tf.saved_model.load(str(workdir / "export"))
    for name in TRAINING_FREE_HEADS:
        classifier = FewShotClassifier.load(workdir / "export", name).fit(SUPPORT, LABELS)
        expected = model.signatures[name](
            support_images=SUPPORT, support_labels=np.int32(LABELS), query_images=QUERY
        )
        assert classifier.calibrated
        np.testing.assert_allclose(
            classifier.predict_proba(QUERY), expected["probabilities"], atol=1e-5
        )
