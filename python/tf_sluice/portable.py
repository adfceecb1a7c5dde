"""`to_stock` and `export`: turn what holds Sluice ops into TensorFlow that needs no plugin.

Arguments are left unchanged. `export` writes a whole model or nothing.
"""

import os
import pathlib
from typing import Any, TypeAlias

import tensorflow as tf

from tf_sluice import atomic, dialect
from tf_sluice import tf_internals as internals
from tf_sluice.ir.emit import LOWERING_ATTR, XLA_ATTR
from tf_sluice.legacy import model_files

GraphDef: TypeAlias = tf.compat.v1.GraphDef
MetaGraphDef: TypeAlias = tf.compat.v1.MetaGraphDef
ConcreteFunction = tf.types.experimental.ConcreteFunction


def to_stock(x: Any) -> Any:
    """Returns a copy of `x` with TensorFlow's If, Case and While in place of Sluice's.

    Args:
      x: a GraphDef, a MetaGraphDef, a Graph (which gives a GraphDef), a concrete function, or a
        `tf.function` with an input signature (which gives a concrete function). The copy of a
        function has the same signature and shares its variables.
    """
    if isinstance(x, tf.Graph):
        return to_stock(x.as_graph_def())
    if isinstance(x, tf.compat.v1.GraphDef):
        return _stock_graph_def(x)
    if isinstance(x, tf.compat.v1.MetaGraphDef):
        return _stock_meta_graph(x)
    if isinstance(x, ConcreteFunction):
        return _stock_function(x)
    if isinstance(x, tf.types.experimental.PolymorphicFunction):
        if x.input_signature is None and x.function_type.parameters:
            raise TypeError("Pass `function.get_concrete_function(...)`, to fix its arguments.")
        return _stock_function(x.get_concrete_function())
    raise TypeError(
        f"to_stock takes a graph or a function, but got a {type(x).__name__}. "
        "For a model or a SavedModel directory, use sluice.export."
    )


def export(
    obj: Any, path: str | os.PathLike[str], signatures: Any = None, options: Any = None
) -> None:
    """Writes a SavedModel that loads, runs and differentiates without Sluice.

    Args:
      obj: anything that `tf.saved_model.save` takes, a Keras model, or the path of a SavedModel.
        The path of a GraphDef or `.meta` file gives a file of the same kind.
      path: a local directory that is new, empty, or holds nothing but an earlier SavedModel.
      signatures: as for `tf.saved_model.save`.
      options: as for `tf.saved_model.save`.
    """
    if "://" in os.fspath(path):
        raise ValueError(f"export writes to a local directory, but got {path}.")
    if isinstance(obj, (str, os.PathLike)):
        if signatures is not None or options is not None:
            raise TypeError("A model that is already saved takes no `signatures` or `options`.")
        model_files.write(_stock_model(model_files.read(obj)), path)
        return
    target = pathlib.Path(path).resolve()
    atomic.check_room_for_saved_model(target)
    with atomic.replacing(target) as draft:
        if isinstance(obj, tf.keras.Model) and signatures is None and options is None:
            obj.export(str(draft), verbose=False)
        else:
            tf.saved_model.save(obj, str(draft), signatures, options)
        model = _stock_model(model_files.read(draft))
        model.file.write_bytes(model.proto.SerializeToString(deterministic=True))
        internals.fingerprinting_utils.write_fingerprint(str(draft))


def _stock_model(model: model_files.Model) -> model_files.Model:
    """Converts a model that was just read, in place."""
    for proto in model.meta_graphs or [model.proto]:
        proto.CopyFrom(to_stock(proto))
    return model


def _stock_graph_def(graph_def: GraphDef) -> GraphDef:
    result = dialect.to_stock(graph_def)
    signatures = {f.signature.name: f.signature for f in result.library.function}
    for original, node in zip(dialect.all_nodes(graph_def), dialect.all_nodes(result)):
        if node.op == original.op:
            continue
        # Stock ops are several times slower unless lowered. Switch takes only booleans.
        if _tests_a_boolean(node, signatures) and (
            XLA_ATTR not in node.attr or original.op.startswith("SluiceXla")
        ):
            node.attr[LOWERING_ATTR].b = True
    return result


def _tests_a_boolean(node: Any, signatures: dict[str, Any]) -> bool:
    if "cond" not in node.attr:
        return "Tcond" not in node.attr or node.attr["Tcond"].type == tf.bool
    name = node.attr["cond"].func.name
    if name not in signatures:
        raise ValueError(f"{node.name} calls the function {name!r}, which the graph does not hold.")
    return [result.type for result in signatures[name].output_arg] == [tf.bool]


def _stock_meta_graph(meta_graph: MetaGraphDef) -> MetaGraphDef:
    result = MetaGraphDef()
    result.CopyFrom(meta_graph)
    result.graph_def.CopyFrom(_stock_graph_def(meta_graph.graph_def))
    listed = result.meta_info_def.stripped_op_list.op
    ours = {op.name for op in listed if op.name in dialect.STOCK_NAMES}
    kept = {op.name: op for op in listed if op.name not in ours}
    for name in map(dialect.STOCK_NAMES.__getitem__, ours):
        kept[name] = internals.op_def_registry.get(name)
    op_list = type(result.meta_info_def.stripped_op_list)(op=[kept[name] for name in sorted(kept)])
    result.meta_info_def.stripped_op_list.CopyFrom(op_list)
    return result


def _stock_function(function: Any) -> Any:
    source = function.graph
    graph_def = GraphDef(library=source.as_graph_def().library)
    graph_def.library.function.append(function.function_def)
    # Loading gives each function a new name, which keeps the copies apart from the originals.
    with tf.init_scope():
        library = internals.function_deserialization.load_function_def_library(
            _stock_graph_def(graph_def).library
        )
    loaded = library[function.function_def.signature.name]
    graph = loaded.graph
    graph.structured_input_signature = source.structured_input_signature
    graph.structured_outputs = source.structured_outputs
    graph.variables = source.variables
    captured = function.captured_inputs
    graph.function_captures.reset_captures(
        captured, graph.inputs[len(graph.inputs) - len(captured) :]
    )
    for old, new in zip(source.inputs, graph.inputs):
        internals.handle_data_util.copy_handle_data(old, new)

    result = type(loaded).from_func_graph(graph, function.function_type, function._attrs)
    result._arg_keywords = function._arg_keywords
    result._num_positional_args = function._num_positional_args
    result._original = function  # It keeps the callbacks of py_function alive.
    return result
