"""Turns a TensorFlow function into a graph of constants and operations that converters accept."""

import itertools
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
import tensorflow as tf
from tensorflow.python.framework.convert_to_constants import convert_variables_to_constants_v2
from tensorflow.python.util import deprecation

type GraphFunction = Callable[[tf.Tensor], dict[str, tf.Tensor]]

_XLA_ATTRIBUTE = "_XlaMustCompile"


class FrozenGraph(NamedTuple):
    """A `GraphDef`, the name of its input tensor, and those of its output tensors by key."""

    graph_def: Any
    input_name: str
    output_names: dict[str, str]


@deprecation.silence()
def freeze_function(function: GraphFunction, input_spec: tf.TensorSpec) -> FrozenGraph:
    """Traces `function`, inlines its variables, and drops its assertions."""
    traced = tf.function(function, autograph=False).get_concrete_function(input_spec)
    frozen = convert_variables_to_constants_v2(
        traced, lower_control_flow=False, aggressive_inlining=True
    )
    keys = sorted(traced.structured_outputs)  # The order in which a function flattens a dict.
    output_names = {key: tensor.name for key, tensor in zip(keys, frozen.outputs, strict=True)}
    graph_def = frozen.graph.as_graph_def()
    for node in graph_def.node:
        node.input[:] = [name for name in node.input if not name.startswith("^")]
    graph_def = tf.compat.v1.graph_util.extract_sub_graph(
        graph_def, [tensor.op.name for tensor in frozen.outputs]
    )
    remove_xla_attributes(graph_def)
    _rewrite_erfc(graph_def)
    _bypass_batch_padding(graph_def, frozen.graph)
    _bypass_resizing(graph_def)
    return FrozenGraph(graph_def, frozen.inputs[0].name, output_names)


def remove_xla_attributes(graph_def: Any) -> bool:
    """Lets `graph_def` run without XLA, and returns whether it needed XLA before.

    Keras compiles every grouped convolution, although TensorFlow has a kernel for it.
    """
    functions = graph_def.library.function
    needed_xla = False
    for item in itertools.chain(graph_def.node, functions, *(f.node_def for f in functions)):
        if _XLA_ATTRIBUTE in item.attr and item.attr[_XLA_ATTRIBUTE].b:
            del item.attr[_XLA_ATTRIBUTE]
            needed_xla = True
    return needed_xla


def _rewrite_erfc(graph_def: Any) -> None:
    """Rewrites GELU's erfc(-x c) as erf(x c) + 1, the form that both converters recognize."""
    nodes = {node.name: node for node in graph_def.node}
    for erfc in [node for node in graph_def.node if node.op == "Erfc"]:
        product = nodes[erfc.input[0]]
        if product.op != "Mul" or (negation := nodes[product.input[0]]).op != "Neg":
            continue
        product.input[0] = negation.input[0]
        erf = graph_def.node.add(name=f"{erfc.name}/erf")
        _replace_operation(erf, "Erf", [product.name], T=tf.float32)
        one = graph_def.node.add(name=f"{erfc.name}/one")
        _replace_operation(one, "Const", [], dtype=tf.float32)
        one.attr["value"].tensor.CopyFrom(tf.make_tensor_proto(1.0))
        _replace_operation(erfc, "AddV2", [erf.name, one.name], T=tf.float32)


def _bypass_batch_padding(graph_def: Any, graph: tf.Graph) -> None:
    """Removes the backbones' padding of a batch to 2 images, which only oneDNN needs.

    It would double the time for one image, and LiteRT's converter cannot infer its output's shape.
    """
    for node in graph_def.node:
        if node.op != "Pad":
            continue
        images, paddings = graph.get_operation_by_name(node.name).inputs
        if paddings.op.type == "Pack":  # It has one row per axis, and is not a constant.
            rows = [tf.get_static_value(row) for row in paddings.op.inputs]
            if rows[0] is None and all(np.array_equal(row, [0, 0]) for row in rows[1:]):
                _replace_operation(node, "Identity", node.input[:1], T=images.dtype)


def _bypass_resizing(graph_def: Any) -> None:
    """Replaces the resize of formats 1 and 2 with a cast. Its input is resized already."""
    for node in graph_def.node:
        if node.op == "ScaleAndTranslate":
            input_type = tf.as_dtype(node.attr["T"].type)
            _replace_operation(node, "Cast", node.input[:1], SrcT=input_type, DstT=tf.float32)


def _replace_operation(node: Any, operation: str, inputs: list[str], **dtypes: tf.DType) -> None:
    """Sets everything but the name of `node`, so that its consumers stay connected."""
    node.op, node.input[:] = operation, inputs
    node.attr.clear()
    for attribute, dtype in dtypes.items():
        node.attr[attribute].type = dtype.as_datatype_enum
