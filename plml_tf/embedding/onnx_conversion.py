"""Converts a TensorFlow function to an ONNX model of standard operators."""

from typing import Any

import tensorflow as tf
from tensorflow.python.util import deprecation

from plml_tf.embedding.graph_freezing import GraphFunction, freeze_function
from plml_tf.embedding.quantization import MIN_QUANTIZED_ELEMENTS, quantize_per_channel

_OPSET = 18
# The axis of each operator's weights, its second input, that indexes the output channels.
_CHANNEL_AXES = {"Conv": 0, "MatMul": 1}


@deprecation.silence()  # tf2onnx calls TensorFlow 1's functions.
def convert_to_onnx(
    function: GraphFunction, input_spec: tf.TensorSpec, quantize: bool = False
) -> bytes:
    """Returns a model whose input is `input_spec.name`, and whose outputs are `function`'s keys.

    Args:
        quantize: Stores the weights as int8.
    """
    import tf2onnx

    graph_def, input_name, output_names = freeze_function(function, input_spec)
    new_names = {name: key for key, name in output_names.items()} | {input_name: input_spec.name}
    model, _ = tf2onnx.convert.from_graph_def(
        graph_def,
        name="plml_tf",
        input_names=[input_name],
        output_names=list(output_names.values()),
        opset=_OPSET,
        tensors_to_rename=new_names,
    )
    if quantize:
        _quantize_weights(model.graph)
    return model.SerializeToString()


def _quantize_weights(graph: Any) -> None:
    """Replaces large weights with int8 values and one scale per output channel.

    ONNX Runtime's `quantize_dynamic` also quantizes activations, with one scale for the whole
    batch, so one image would affect the probabilities of another.
    """
    from onnx import helper, numpy_helper

    axis_by_name = {
        node.input[1]: _CHANNEL_AXES[node.op_type]
        for node in graph.node
        if node.op_type in _CHANNEL_AXES
    }
    for initializer in [tensor for tensor in graph.initializer if tensor.name in axis_by_name]:
        name, weights = initializer.name, numpy_helper.to_array(initializer)
        if weights.size < MIN_QUANTIZED_ELEMENTS or weights.ndim not in (2, 4):
            continue
        values, scales = quantize_per_channel(weights, axis_by_name[name])
        inputs = [f"{name}/int8", f"{name}/scale"]
        initializer.CopyFrom(numpy_helper.from_array(values, inputs[0]))
        graph.initializer.append(numpy_helper.from_array(scales, inputs[1]))
        node = helper.make_node("DequantizeLinear", inputs, [name], axis=axis_by_name[name])
        graph.node.insert(0, node)
