"""Rewrites TF1 TensorArrays as TensorLists, in a graph that still has its Switch and Merge nodes.

An array is a hidden buffer, ordered by a "flow" that passes from op to op. A list is a value, so it
takes the flow's place and the handle falls away. An array stays as it is unless its flow shows
every write; the arrays of TF1's own gradients do not.
"""

import dataclasses
import functools
from collections.abc import Collection, Sequence
from typing import Any

import tensorflow as tf

from tf_sluice import tf_internals as internals
from tf_sluice.legacy import graphs
from tf_sluice.legacy.graphs import GraphDef, NodeDef

_FORWARDING_OPS = ("Enter", "Exit", "NextIteration", "Identity", "Switch", "Merge")
_WRITERS = ("TensorArrayWriteV3", "TensorArrayScatterV3", "TensorArraySplitV3")
_READERS = ("TensorArrayReadV3", "TensorArrayGatherV3", "TensorArrayConcatV3", "TensorArraySizeV3")


@dataclasses.dataclass
class _Array:
    source: NodeDef
    users: list[NodeDef]
    flow_carriers: list[NodeDef]


@dataclasses.dataclass
class ListNodes:
    """The names of the constants that hold a list's element shape, and of the ops that fill it."""

    shapes: list[str]
    writers: list[str]


def replace_tensor_arrays(graph_def: GraphDef, fetched: Collection[str]) -> list[ListNodes]:
    """Edits `graph_def` in place. The old handles stay, unread, for pruning to remove."""
    rewriter = _Rewriter(graph_def, set(map(graphs.tensor_name, fetched)))
    arrays = [rewriter.trace(node) for node in graph_def.node if node.op == "TensorArrayV3"]
    return [rewriter.replace(array) for array in arrays if array]


def refine_element_shapes(
    graph_def: GraphDef, lists: Sequence[ListNodes], converted: GraphDef
) -> bool:
    """Gives the lists in `graph_def` the shapes that its conversion is seen to write to them.

    TFLite, XLA and the loop rewrites need those. Returns whether any became more specific.
    """
    nodes = graphs.nodes_by_name(graph_def)
    known = lambda name: _as_shape(tf.make_ndarray(nodes[name].attr["value"].tensor))
    lists = [each for each in lists if not known(each.shapes[0]).is_fully_defined()]
    written = _written_shapes(converted, {name for each in lists for name in each.writers})
    refined = False
    for each in lists:
        shapes = [written.get(name, tf.TensorShape(None)) for name in each.writers]
        common = functools.reduce(
            tf.TensorShape.most_specific_compatible_shape, shapes or [tf.TensorShape(None)]
        )
        for name in each.shapes:
            if known(name).is_compatible_with(common) and not known(name).is_subtype_of(common):
                graphs.make_constant(
                    nodes[name], _as_sizes(known(name).merge_with(common)), tf.int32
                )
                refined = True
    return refined


def _written_shapes(converted: GraphDef, writers: set[str]) -> dict[str, tf.TensorShape]:
    if not writers:
        return {}
    with graphs.imported(converted).as_default() as root:
        bodies = [
            internals.function_def_to_graph.function_def_to_graph(function)
            for function in converted.library.function
            if any(node.name in writers for node in function.node_def)
        ]
    shapes = {}
    for op in (op for graph in [root, *bodies] for op in graph.get_operations()):
        if op.name in writers and op.type == "TensorListSetItem":
            shapes[op.name] = op.inputs[2].shape
        elif op.name in writers and op.type == "TensorListFromTensor":
            shapes[op.name] = op.inputs[0].shape[1:]
    return shapes


def _as_shape(sizes: Any) -> tf.TensorShape:
    return tf.TensorShape([None if n < 0 else n for n in sizes] if sizes.ndim else None)


def _as_sizes(shape: tf.TensorShape) -> int | list[int]:
    return -1 if shape.rank is None else [-1 if n is None else n for n in shape.as_list()]


def _data_inputs(node: NodeDef) -> list[str]:
    return [graphs.tensor_name(source) for source in node.input if source[:1] != "^"]


def _passed_on(node: NodeDef) -> list[str]:
    return [f"{node.name}:{port}" for port in range(2 if node.op == "Switch" else 1)]


class _Rewriter:
    def __init__(self, graph_def: GraphDef, fetched: set[str]) -> None:
        self._graph_def = graph_def
        self._fetched = fetched
        self._nodes = graphs.nodes_by_name(graph_def)
        self._readers = graphs.readers_of(graph_def)

    def trace(self, source: NodeDef) -> _Array | None:
        """Follows the handle and the flow. None if either goes where a list could not follow."""
        handles, handle_carriers, users = self._follow(f"{source.name}:0", through=())
        flows, flow_carriers, flow_users = self._follow(f"{source.name}:1", through=_WRITERS)
        for node in users:
            if node.op not in _WRITERS + _READERS or _data_inputs(node)[-1] not in flows:
                return None
            if node.op in _WRITERS and not self._readers.get(f"{node.name}:0"):
                return None
        merges_others = any(
            node.op == "Merge" and not carried.issuperset(_data_inputs(node))
            for carriers, carried in [(handle_carriers, handles), (flow_carriers, flows)]
            for node in carriers
        )
        strays = {node.name for node in flow_users} - {node.name for node in users}
        if merges_others or strays or self._fetched & (handles | flows):
            return None
        return _Array(source, users, flow_carriers)

    def _follow(
        self, start: str, through: tuple[str, ...]
    ) -> tuple[set[str], list[NodeDef], list[NodeDef]]:
        """The tensors that `start` becomes, the nodes that forward it, and its other readers."""
        tensors, pending = {start}, [start]
        reached = {}
        while pending:
            for node, _ in self._readers.get(pending.pop(), ()):
                if node.name not in reached and node.op in _FORWARDING_OPS + through:
                    tensors.update(_passed_on(node))
                    pending += _passed_on(node)
                reached[node.name] = node
        forwarding = [node for node in reached.values() if node.op in _FORWARDING_OPS]
        return tensors, forwarding, [n for n in reached.values() if n.op not in _FORWARDING_OPS]

    def replace(self, array: _Array) -> ListNodes:
        source = array.source
        writers = [node.name for node in array.users if node.op in _WRITERS]
        dtype = graphs.type_attr(source.attr["dtype"].type)
        types = {"element_dtype": dtype, "shape_type": graphs.type_attr(tf.int32)}
        size = source.input[0]
        shape = _shape_attr(source, "element_shape")
        reserve = self._add(source.name + "/list")
        reserve.input.extend(name for name in source.input if name[:1] == "^")
        sizes = self._shape_constant(shape, reserve, beside=size)
        graphs.rewrite(reserve, "TensorListReserve", [sizes, size], **types)
        for node, position in self._readers.get(f"{source.name}:1", ()):
            node.input[position] = reserve.name
        result = ListNodes([sizes], writers)
        calls = []
        for node in array.users:
            own = _shape_attr(node, "element_shape")
            own = shape.merge_with(own) if shape.is_compatible_with(own) else shape
            result.shapes.append(self._shape_constant(own, node, beside=_data_inputs(node)[-1]))
            calls.append((node, *self._translate(array, node, result.shapes[-1])))
        for node, op, inputs in calls:
            grows = tf.compat.v1.AttrValue(b=source.attr["dynamic_size"].b)
            graphs.rewrite(node, op, inputs, resize_if_index_out_of_bounds=grows, **types)
        for node in array.flow_carriers:
            node.attr["T"].type = tf.variant.as_datatype_enum
            node.attr.pop("_output_shapes", None)
        return result

    def _translate(self, array: _Array, node: NodeDef, sizes: str) -> tuple[str, list[str]]:
        _, *operands, flow = _data_inputs(node)
        match node.op:
            case "TensorArrayWriteV3":
                return "TensorListSetItem", [flow, *operands]
            case "TensorArrayReadV3":
                return "TensorListGetItem", [flow, *operands, sizes]
            case "TensorArraySizeV3":
                return "TensorListLength", [flow]
            case "TensorArrayGatherV3" if self._is_every_index(array, operands[0], flow):
                return "TensorListStack", [flow, sizes]
            case "TensorArrayGatherV3":
                return "TensorListGather", [flow, *operands, sizes]
            case "TensorArrayScatterV3" if self._only_unstacks(array, *operands):
                return "TensorListFromTensor", [operands[1], sizes]
            case "TensorArrayScatterV3":
                return "TensorListScatterIntoExistingList", [flow, operands[1], operands[0]]
            case "TensorArraySplitV3":
                return "TensorListSplit", [operands[0], sizes, operands[1]]
        leading = self._constant([], tf.int64, node, beside=flow)
        return "TensorListConcatV2", [flow, sizes, leading]

    def _origin(self, tensor: str) -> NodeDef:
        """The node that computes a value, behind those that only hand it on."""
        node = self._nodes[graphs.node_name(tensor)]
        while node.op in ("Identity", "Switch") or (
            node.op == "Enter" and node.attr["is_constant"].b
        ):
            node = self._nodes[graphs.node_name(node.input[0])]
        return node

    def _integers(self, tensor: str) -> list[int] | None:
        node = self._origin(tensor)
        return (
            tf.make_ndarray(node.attr["value"].tensor).ravel().tolist()
            if node.op == "Const"
            else None
        )

    def _range_limit(self, indices: str) -> str | None:
        """`n`, if `indices` is `range(n)`."""
        node = self._origin(indices)
        if node.op != "Range" or [*map(self._integers, node.input[0:3:2])] != [[0], [1]]:
            return None
        return node.input[1]

    def _is_every_index(self, array: _Array, indices: str, flow: str) -> bool:
        limit, size = self._range_limit(indices), array.source.input[0]
        counter = limit and self._origin(limit)
        if counter and counter.op == "TensorArraySizeV3" and _data_inputs(counter)[1] == flow:
            return True
        if array.source.attr["dynamic_size"].b:
            return False
        count = self._integers(size)
        if limit is None:
            listed = self._integers(indices)
            return listed is not None and count == [len(listed)] and listed == [*range(len(listed))]
        return graphs.tensor_name(limit) == graphs.tensor_name(size) or (
            count is not None and count == self._integers(limit)
        )

    def _only_unstacks(self, array: _Array, indices: str, value: str) -> bool:
        """Whether the array is just the rows of `value`, read one at a time."""
        others = sorted(node.op for node in array.users if node.op != "TensorArrayReadV3")
        listed = self._integers(indices)
        in_order = self._range_limit(indices) or (listed and listed == [*range(len(listed))])
        return others == ["TensorArrayScatterV3"] and bool(in_order)

    def _shape_constant(self, shape: tf.TensorShape, user: NodeDef, beside: str) -> str:
        return self._constant(_as_sizes(shape), tf.int32, user, beside)

    def _constant(self, value: object, dtype: tf.DType, user: NodeDef, beside: str) -> str:
        node = self._add(user.name + "/shape")
        node.input.append("^" + graphs.node_name(beside))  # Puts it in the same loop frame.
        return graphs.make_constant(node, value, dtype).name

    def _add(self, name: str) -> NodeDef:
        return graphs.add_node(self._graph_def, self._nodes, name)


def _shape_attr(node: NodeDef, key: str) -> tf.TensorShape:
    return tf.TensorShape(node.attr[key].shape if key in node.attr else None)
