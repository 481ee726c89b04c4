"""Converts a TensorFlow function to a LiteRT model of built-in operations."""

import tempfile

import numpy as np
import tensorflow as tf
from tensorflow.lite.python import schema_py_generated as schema
from tensorflow.lite.tools import flatbuffer_utils

from plml_tf.embedding.graph_freezing import GraphFunction, freeze_function
from plml_tf.embedding.quantization import MIN_QUANTIZED_ELEMENTS, quantize_per_channel

SIGNATURE_NAME = "classify"

# The version from which each operator takes float32 inputs and per-channel int8 weights.
_HYBRID_VERSIONS = {schema.BuiltinOperator.CONV_2D: 5, schema.BuiltinOperator.FULLY_CONNECTED: 12}


def convert_to_litert(
    function: GraphFunction, input_spec: tf.TensorSpec, quantize: bool = False
) -> bytes:
    """Returns a model whose signature maps `input_spec.name` to `function`'s keys.

    Args:
        quantize: Stores large weights as int8. The runtime then quantizes their inputs on the fly.
    """
    graph_def, input_name, output_names = freeze_function(function, input_spec)

    @tf.function(input_signature=[input_spec], autograph=False)
    def call_graph(inputs: tf.Tensor) -> dict[str, tf.Tensor]:
        outputs = tf.import_graph_def(graph_def, {input_name: inputs}, list(output_names.values()))
        return dict(zip(output_names, outputs, strict=True))

    # Only a SavedModel can tell the converter the name of a single signature.
    with tempfile.TemporaryDirectory() as directory:
        tf.saved_model.save(tf.Module(), directory, {SIGNATURE_NAME: call_graph})
        content = tf.lite.TFLiteConverter.from_saved_model(directory).convert()
    return _quantize_weights(content) if quantize else content


def _quantize_weights(content: bytes) -> bytes:
    """Applies dynamic-range quantization. The converter's own cannot skip small tensors."""
    model = flatbuffer_utils.read_model_from_bytearray(bytearray(content))
    graph = model.subgraphs[0]
    for operator in graph.operators:
        code = model.operatorCodes[operator.opcodeIndex]
        if code.builtinCode not in _HYBRID_VERSIONS:
            continue
        tensor = graph.tensors[operator.inputs[1]]
        data = model.buffers[tensor.buffer].data
        if data is None or np.prod(tensor.shape) < MIN_QUANTIZED_ELEMENTS:
            continue
        code.version = max(code.version, _HYBRID_VERSIONS[code.builtinCode])
        if code.builtinCode == schema.BuiltinOperator.FULLY_CONNECTED:
            operator.builtinOptions.asymmetricQuantizeInputs = True
        if tensor.type == schema.TensorType.INT8:  # An earlier operator shares these weights.
            continue
        weights = np.frombuffer(data, np.float32).reshape(tensor.shape)
        values, scales = quantize_per_channel(weights, channel_axis=0)
        # Equal tensors share a buffer, so this one gets a new buffer.
        tensor.type, tensor.buffer = schema.TensorType.INT8, len(model.buffers)
        model.buffers.append(schema.BufferT(data=values.view(np.uint8).ravel()))
        tensor.quantization = schema.QuantizationParametersT(
            scale=scales, zeroPoint=np.zeros(len(scales), np.int64)
        )
    used_buffers = {tensor.buffer for graph in model.subgraphs for tensor in graph.tensors}
    used_buffers |= {entry.buffer for entry in model.metadata}
    for index in set(range(len(model.buffers))) - used_buffers:
        model.buffers[index].data = None
    return flatbuffer_utils.convert_object_to_bytearray(model)
