"""The hooks through which the pipeline asks a method what it supports."""

import numpy as np
import pytest
from ml_collections import ConfigDict

from plml_tf.training.method import ClosedForm
from tests.support import METHODS, Conv2, create_method

MAML_FAMILY = {"maml", "anil", "boil", "gp_maml", "gp_anil", "gp_boil", "mpl"}
PLML_FAMILY = {"proto", "ep", "plml_proto", "plml_ep"}


@pytest.mark.parametrize("name", METHODS)
def test_capabilities_follow_the_method_family(name):
    method_class = METHODS[name]
    assert method_class.supports_ablations == (name in MAML_FAMILY)
    assert method_class.supports_own_classes == (name in PLML_FAMILY)
    assert method_class.get_max_ways(ConfigDict({"ways": 7})) == (
        7 if name in MAML_FAMILY else None
    )


def test_closed_form_plugin_trains_without_the_loop(monkeypatch):
    class ConstantBias(ClosedForm):
        def fit(self):
            self.network.classifier.bias.assign(np.full(4, 3.0))

    monkeypatch.setitem(METHODS, "constant_bias", ConstantBias)
    method = create_method("constant_bias", Conv2)
    weights = method.train(run_loop=pytest.fail)
    np.testing.assert_array_equal(weights["classifier/1_bias"], 3)
    assert method.learner().main_head.inference == "inductive"
