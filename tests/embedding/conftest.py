import keras_hub
import numpy as np
import pytest


@pytest.fixture(scope="session")
def create_random_dinov2():
    def create(input_size, num_registers=0):
        """Returns a small network in which every weight, including biases and gains, matters."""
        model = keras_hub.models.DINOV2Backbone(
            patch_size=7,
            num_layers=2,
            hidden_dim=32,
            num_heads=2,
            intermediate_dim=64,
            num_register_tokens=num_registers,
            image_shape=(input_size, input_size, 3),
            position_embedding_shape=(28, 28),
        )
        rng = np.random.default_rng(0)
        for weight in model.weights:
            weight.assign(rng.normal(0, 0.2 if weight.name == "kernel" else 0.7, weight.shape))
        return model

    return create
