"""Converts KerasHub's DINOv2 to an int8 graph of ONNX Runtime's fused operators.

A general converter leaves attention and normalization as dozens of elementwise operators, and its
quantizer loses accuracy to DINOv2's outlier activations. Here each layer maps to one operator, and
every rescaling is folded into the weights.
"""

from typing import Any

import numpy as np
from onnx import TensorProto, helper, numpy_helper

_ONNX_OPSET, _IR_VERSION = 21, 10
_RUNTIME_DOMAIN = "com.microsoft"
_FUSED_OPERATORS = {"DynamicQuantizeMatMul", "FastGelu", "MultiHeadAttention"}
_MAX_INT8 = 127
# It keeps the scale of an all-zero row or column finite.
_MIN_MAGNITUDE = 1e-12
# A normalized activation rarely exceeds this many standard deviations.
_ACTIVATION_DEVIATIONS = 3
# The lower bound on a token's scale. It exceeds the magnitude of GELU's minimum, -0.17.
_MIN_TOKEN_SCALE = np.float32(0.5)


class _GraphBuilder:
    """Collects ONNX nodes. A tensor is its name, and an array becomes an initializer."""

    def __init__(self) -> None:
        self.nodes: list[Any] = []
        self.initializers: list[Any] = []

    def add_node(self, operator: str, *inputs: Any, **attributes: Any) -> str:
        output = f"{operator}_{len(self.nodes)}"
        domain = _RUNTIME_DOMAIN if operator in _FUSED_OPERATORS else ""
        names = [name if isinstance(name, str) else self._add_constant(name) for name in inputs]
        self.nodes.append(helper.make_node(operator, names, [output], domain=domain, **attributes))
        return output

    def add_dense(self, tokens: str, kernel: np.ndarray, bias: np.ndarray | str = "") -> str:
        """Adds `tokens @ kernel + bias`, with `tokens` quantized to uint8 at run time."""
        return self.add_node("DynamicQuantizeMatMul", tokens, *quantize_kernel(kernel), "", bias)

    def add_class_token_slice(self, tokens: str) -> str:
        return self.add_node("Slice", tokens, [0], [1], [1])

    def _add_constant(self, value: Any) -> str:
        name = f"constant_{len(self.initializers)}"
        self.initializers.append(numpy_helper.from_array(np.asarray(value), name))
        return name


def convert_dinov2(
    model: Any, pixel_scale: np.ndarray, pixel_offset: np.ndarray, image_size: int
) -> bytes:
    """Returns an ONNX model from `images`, uint8 `[1, size, size, 3]`, to `features` `[1, width]`.

    Args:
        model: A `keras_hub.models.DINOV2Backbone` with GELU feed-forward layers.
        pixel_scale, pixel_offset: They map 0..255 to the input range of `model`.
        image_size: The `size` of `images`. They are resized if `model` has another input size.
    """
    graph = _GraphBuilder()
    pixels = graph.add_node("Cast", "images", to=TensorProto.FLOAT)
    if image_size != model.image_shape[0]:
        pixels = _add_resize(graph, pixels, model.image_shape[0])
    tokens = _add_embedding(graph, pixels, model.embeddings, pixel_scale, pixel_offset)
    blocks = model.encoder.layers
    for block in blocks:
        tokens = _add_attention(graph, tokens, block, class_token_only=block is blocks[-1])
        tokens = _add_feed_forward(graph, tokens, block)
    norm = model.layernorm
    tokens = graph.add_node("LayerNormalization", tokens, *norm.get_weights(), epsilon=norm.epsilon)
    graph.nodes.append(helper.make_node("Flatten", [tokens], ["features"]))
    input_shape = [1, image_size, image_size, 3]
    inputs = [helper.make_tensor_value_info("images", TensorProto.UINT8, input_shape)]
    outputs = [helper.make_tensor_value_info("features", TensorProto.FLOAT, [1, model.hidden_dim])]
    return helper.make_model(
        helper.make_graph(graph.nodes, "dinov2", inputs, outputs, graph.initializers),
        opset_imports=[
            helper.make_opsetid("", _ONNX_OPSET),
            helper.make_opsetid(_RUNTIME_DOMAIN, 1),
        ],
        ir_version=_IR_VERSION,
    ).SerializeToString()


def quantize_kernel(kernel: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Returns int8 weights `[inputs, outputs]` and float32 scales `[outputs]` for `kernel`.

    Without VNNI, x86 adds the products of two adjacent rows in saturating int16. Bounding the sum
    of each such pair of weights by 128 rules saturation out, with less than half the squared error
    of the usual remedy, 7-bit weights.
    """
    pair_sums = np.add.reduceat(kernel, np.arange(0, len(kernel), 2))
    scales = np.maximum(_compute_max_magnitude(kernel, 0), _compute_max_magnitude(pair_sums, 0))
    scales /= _MAX_INT8
    return np.rint(kernel / scales).astype(np.int8), scales


def _compute_max_magnitude(array: np.ndarray, axis: int) -> np.ndarray:
    return np.abs(array).max(axis, initial=_MIN_MAGNITUDE)


def _compute_smoothing(kernel: np.ndarray, activation_ranges: np.ndarray | float) -> np.ndarray:
    """Returns factors `[inputs]` that divide the activations and multiply the rows of `kernel`.

    They equalize the ranges of the two, as in SmoothQuant (Xiao et al., 2023), equation 4.
    """
    row_ranges = _compute_max_magnitude(kernel / _compute_max_magnitude(kernel, 0), 1)
    return np.sqrt(activation_ranges / row_ranges)


def _add_resize(graph: _GraphBuilder, pixels: str, size: int) -> str:
    """Adds the equivalent of `resize_images(pixels, size, "bicubic")`, clipped to 0..255."""
    options = {"mode": "cubic", "cubic_coeff_a": -0.5, "antialias": 1, "exclude_outside": 1}
    planes = graph.add_node("Transpose", pixels, perm=[0, 3, 1, 2])
    planes = graph.add_node("Resize", planes, "", "", [1, 3, size, size], **options)
    planes = graph.add_node("Clip", planes, np.float32(0), np.float32(255))
    return graph.add_node("Transpose", planes, perm=[0, 2, 3, 1])


def _add_embedding(
    graph: _GraphBuilder, pixels: str, layer: Any, pixel_scale: np.ndarray, pixel_offset: np.ndarray
) -> str:
    """Adds the tokens `[1, tokens, width]` of `pixels`: class token, registers, then patches."""
    kernel, bias = layer.patch_embeddings.projection.get_weights()
    patch_size, width = layer.patch_size, layer.hidden_dim
    grid_size = layer.image_shape[0] // patch_size
    pixels = graph.add_node("Slice", pixels, [0, 0], [grid_size * patch_size] * 2, [1, 2])
    pixels = graph.add_node("Reshape", pixels, [grid_size, patch_size, grid_size, -1])
    pixels = graph.add_node("Transpose", pixels, perm=[0, 2, 1, 3])
    pixels = graph.add_node("Reshape", pixels, [1, grid_size**2, -1])
    scaled_kernel = (kernel * pixel_scale[..., None]).reshape(-1, width)
    bias = bias + (kernel * pixel_offset[..., None]).sum((0, 1, 2))
    positions = layer.interpolated_position_embeddings.numpy()
    patches = graph.add_node("MatMul", pixels, scaled_kernel)
    patches = graph.add_node("Add", patches, bias + positions[:, 1:])
    registers = [layer.register_tokens.numpy()] if layer.num_register_tokens else []
    class_token = layer.cls_token.numpy() + positions[:, :1]
    return graph.add_node("Concat", class_token, *registers, patches, axis=1)


def _add_smoothed_norm(
    graph: _GraphBuilder, tokens: str, norm: Any, kernel: np.ndarray
) -> tuple[str, np.ndarray]:
    """Adds the layer normalization that precedes `kernel`. Returns it, and the kernel to use."""
    gamma, beta = norm.get_weights()
    ranges = _ACTIVATION_DEVIATIONS * np.abs(gamma) + np.abs(beta) + _MIN_MAGNITUDE
    factors = _compute_smoothing(kernel, ranges)
    tokens = graph.add_node(
        "LayerNormalization", tokens, gamma / factors, beta / factors, epsilon=norm.epsilon
    )
    return tokens, kernel * factors[:, None]


def _add_attention(graph: _GraphBuilder, tokens: str, block: Any, class_token_only: bool) -> str:
    """Adds the attention branch of `block` and its residual connection."""
    attention, width = block.attention.attention, block.hidden_dim
    projections = (attention.query_dense, attention.key_dense, attention.value_dense)
    kernel = np.hstack([dense.kernel.numpy().reshape(width, width) for dense in projections])
    query_bias, key_bias, value_bias = (dense.bias.numpy().ravel() for dense in projections)
    output_kernel = attention.output_dense.kernel.numpy().reshape(width, width)
    factors = _compute_smoothing(output_kernel, 1.0)

    normalized, kernel = _add_smoothed_norm(graph, tokens, block.norm1, kernel)
    query_kernel, key_kernel, value_kernel = np.hsplit(kernel, 3)
    keys = graph.add_dense(normalized, key_kernel, key_bias)
    values = graph.add_dense(normalized, value_kernel / factors, value_bias / factors)
    if class_token_only:
        tokens, normalized = map(graph.add_class_token_slice, (tokens, normalized))
    queries = graph.add_dense(normalized, query_kernel, query_bias)
    mixed = graph.add_node("MultiHeadAttention", queries, keys, values, num_heads=block.num_heads)
    [layer_scale] = block.layer_scale1.get_weights()
    update = graph.add_dense(
        mixed,
        output_kernel * factors[:, None] * layer_scale,
        attention.output_dense.bias.numpy() * layer_scale,
    )
    return graph.add_node("Add", tokens, update)


def _add_feed_forward(graph: _GraphBuilder, tokens: str, block: Any) -> str:
    """Adds the feed-forward branch of `block` and its residual connection."""
    kernel, bias = block.mlp.fc1.get_weights()
    normalized, kernel = _add_smoothed_norm(graph, tokens, block.norm2, kernel)
    hidden = graph.add_node("FastGelu", graph.add_dense(normalized, kernel, bias))
    # The runtime quantizes all tokens with one scale, which a few outlier tokens would set.
    scales = graph.add_node("Max", graph.add_node("ReduceMax", hidden, [-1]), _MIN_TOKEN_SCALE)
    hidden = graph.add_node("Mul", hidden, graph.add_node("Reciprocal", scales))
    kernel, bias = block.mlp.fc2.get_weights()
    [layer_scale] = block.layer_scale2.get_weights()
    update = graph.add_node("Mul", graph.add_dense(hidden, kernel * layer_scale), scales)
    return graph.add_node("Add", tokens, graph.add_node("Add", update, bias * layer_scale))
