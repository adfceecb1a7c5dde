"""The public constructs give what stock TensorFlow gives, however they are called."""

import collections

import numpy as np
import pytest
import tensorflow as tf
import tf_sluice as sluice
from support import assert_same, compiled, eagerly, in_session, nodes_of, traced
from tf_sluice.ir import counting

Pair = collections.namedtuple("Pair", "left right")
X = np.arange(1.0, 13.0, dtype=np.float32).reshape(4, 3) / 4


class Masked(tf.experimental.BatchableExtensionType):
    values: tf.Tensor
    mask: tf.Tensor


def nested_cond(cf, x):
    y = x * 2
    return cf.cond(
        x[0, 0] < 1,
        lambda: {"a": Pair(x + 1, [y]), "b": tf.constant(3)},
        lambda: {"a": Pair(x, [x * x]), "b": tf.constant(4)},
    )


def first_true_case(cf, x):
    pairs = [(x[0, 0] > 1, lambda: x), (x[1, 1] > 1, lambda: -x), (x[2, 2] > 1, lambda: 2 * x)]
    return cf.case(pairs, default=lambda: 0 * x)


def switch_with_default(cf, x):
    branches = {1: lambda: x + 1, 0: lambda: x - 1}
    indices = tf.cast(x[0] * 8, tf.int32) - 3  # -1, 1, 3
    return [cf.switch_case(indices[k], branches, default=lambda: -x) for k in range(3)]


def nested_loops(cf, x):
    def outer(i, state):
        inner = lambda j, total: (j + 1, total + x[j] * state["scale"])
        total = cf.while_loop(lambda j, _: j < i, inner, (0, state["total"]))[1]
        return i + 1, {"total": total, "scale": state["scale"] * 0.5}

    return cf.while_loop(lambda i, _: i < 4, outer, (0, {"total": x[0], "scale": 1.0}))


def limited_loop(cf, x):
    step = lambda y: [y * 2]
    return [
        cf.while_loop(lambda y: y[0, 0] < 9, step, [x], maximum_iterations=n) for n in (0, 2, 9)
    ]


def array_loop(cf, x):
    source = tf.TensorArray(x.dtype, 4, clear_after_read=False).unstack(x)
    body = lambda i, out: (i - 1, out.write(3 - i, source.read(i) ** 2))
    return cf.while_loop(lambda i, _: i >= 0, body, (3, tf.TensorArray(x.dtype, 4)))[1].stack()


def array_in_cond(cf, x):
    array = tf.TensorArray(x.dtype, 2).write(0, x[0])
    return cf.cond(x[0, 0] > 0, lambda: array.write(1, x[1]), lambda: array.write(1, x[2])).stack()


def scans(cf, x):
    step = lambda a, e: a * 0.5 + e
    structured = lambda a, e: {"sum": a["sum"] + e[0] * e[1]}
    return [
        cf.scan(step, x),
        cf.scan(step, x, reverse=True),
        cf.scan(step, x[:1]),
        cf.scan(step, x, x[1], reverse=True),
        cf.scan(structured, (x, x[:, 0]), {"sum": x[0]}),
    ]


def folds(cf, x):
    step = lambda a, e: a * 0.5 - e
    return [fold(step, x, start) for fold in (cf.foldl, cf.foldr) for start in (None, x[2])]


def maps(cf, x):
    signature = (tf.int32, tf.TensorSpec([3]))
    return [
        cf.map_fn(lambda row: row * row, x),
        cf.map_fn(lambda p: (tf.cast(p[1], tf.int32), p[0] + 1), (x, x[:, 0]), signature),
        cf.map_fn(lambda row: cf.map_fn(tf.sin, row), x),
    ]


DENSE = [nested_cond, first_true_case, switch_with_default, nested_loops, limited_loop]
DENSE += [array_loop, array_in_cond, scans, folds, maps]


@pytest.mark.parametrize("call", [eagerly, traced, compiled, in_session])
@pytest.mark.parametrize("program", DENSE)
def test_results_match_stock(program, call):
    x = tf.constant(X)
    assert_same(call(lambda x: program(sluice, x), x), traced(lambda x: program(tf, x), x))


class EachCompiled:
    def __getattr__(self, name):
        return lambda *args, **kwargs: getattr(sluice, name)(*args, **kwargs, jit_compile=True)


@pytest.mark.parametrize("program", DENSE)
def test_constructs_compile_themselves(program):
    x = tf.constant(X)
    ops = {node.op for node in nodes_of(lambda x: program(EachCompiled(), x), x)}
    assert ops & {"SluiceXlaIf", "SluiceXlaWhile"}
    assert_same(traced(lambda x: program(EachCompiled(), x), x), program(tf, x))


def test_eager_call_compiles_when_asked():
    assert_same(sluice.scan(lambda a, e: a + e, X, jit_compile=True), np.cumsum(X, 0))
    start = (1, tf.TensorArray(tf.int32, 3).write(0, 7))
    step = lambda i, array: (i + 1, array.write(i, i))
    array = sluice.while_loop(lambda i, _: i < 3, step, start, jit_compile=True)[1]
    assert_same(array.stack(), np.int32([7, 1, 2]))
    with pytest.raises(tf.errors.InvalidArgumentError, match="string"):
        sluice.map_fn(tf.strings.as_string, X, jit_compile=True)


def composite_cond(cf, x):
    def values(k):
        return [
            tf.RaggedTensor.from_row_lengths(x[:, 0] * k, [k, 4 - k]),
            tf.sparse.from_dense(tf.nn.relu(x - k)),
            tf.IndexedSlices(x[:k], tf.range(k, dtype=[tf.int32, tf.int64][k - 1])),
            Masked(x * k, x > k),
            None,
        ]

    return cf.cond(x[0, 0] > 1, lambda: values(1), lambda: values(2))


def composite_loop(cf, x):
    def body(i, ragged, sparse, masked):
        ragged = tf.concat([ragged, ragged * 2], 0)
        return i + 1, ragged, sparse * 2.0, Masked(masked.values + 1, ~masked.mask)

    ragged = tf.RaggedTensor.from_row_lengths(x[:, 0], [1, 3])
    start = (0, ragged, tf.sparse.from_dense(x), Masked(x, x > 1))
    invariants = tuple(map(tf.type_spec_from_value, start))
    invariants = (invariants[0], tf.RaggedTensorSpec([None, None]), *invariants[2:])
    return cf.while_loop(lambda i, *_: i < 2, body, start, invariants)


def composite_maps(cf, x):
    ragged = tf.RaggedTensor.from_row_lengths(x, [1, 3, 0])
    return [
        cf.map_fn(lambda row: row + 1, ragged),
        cf.map_fn(tf.reduce_sum, ragged, fn_output_signature=tf.float32),
        cf.map_fn(tf.range, tf.constant([2, 0, 3]), tf.RaggedTensorSpec([None], tf.int32)),
        cf.map_fn(lambda row: row * 2.0, tf.sparse.from_dense(x)),
        cf.map_fn(lambda m: Masked(m.values * 2, m.mask), Masked(x, x > 1)),
        cf.scan(lambda a, e: a + e, tf.constant(["a", "b", "c"])),
    ]


@pytest.mark.parametrize("call", [eagerly, traced])
@pytest.mark.parametrize("program", [composite_cond, composite_loop, composite_maps])
def test_composite_values_match_stock(program, call):
    x = tf.constant(X)
    assert_same(call(lambda x: program(sluice, x), x), call(lambda x: program(tf, x), x))


def test_emits_stateless_ops_only_for_pure_functions():
    v = tf.Variable(0)

    def program(p):
        sluice.while_loop(lambda i: i < 3, lambda i: v.assign_add(1), [0])
        sluice.switch_case(v, [lambda: v.assign(1), lambda: 2])
        return sluice.cond(
            p, lambda: sluice.while_loop(lambda i: i < 3, lambda i: i + 1, [0]), lambda: [1]
        )

    found = {node.op for node in nodes_of(program, tf.constant(True)) if "Sluice" in node.op}
    assert found == {"SluiceWhile", "SluiceCase", "SluiceStatelessIf", "SluiceStatelessWhile"}


def test_effects_keep_program_order_without_outputs():
    v = tf.Variable(1)

    def double():
        v.assign(v * 2)

    def program(p):
        v.assign_add(2)
        assert sluice.cond(p, double, lambda: None) is None
        before = v.read_value()
        assert sluice.while_loop(lambda: v < 40, double, []) == []
        v.assign_add(1)
        return before, v.read_value()

    assert_same(traced(program, tf.constant(True)), (np.int32(6), np.int32(49)))


def test_tf1_branch_may_return_an_op_and_make_variables():
    with tf.Graph().as_default() as graph, tf.compat.v1.Session() as session:
        tf.compat.v1.add_to_collection("scales", 5.0)
        made = []

        def branch():
            made.append(tf.compat.v1.get_variable("w", initializer=lambda: tf.constant(2.0)))
            tf.compat.v1.add_to_collection("seen", "inside")
            return made[0].assign_add(tf.compat.v1.get_collection("scales")[0], read_value=False)

        p = tf.compat.v1.placeholder(tf.bool, [])
        done = sluice.cond(p, branch, tf.no_op)
        session.run(tf.compat.v1.global_variables_initializer())
        for value in (True, False, True):
            session.run(done, {p: value})
        assert session.run(made[0]) == 12.0
        assert graph.get_collection("seen") == ["inside"]


def test_tf1_control_flow_and_tensor_arrays_mix_with_ours():
    def program(x):
        def body(i, array):
            row = tf.cond(i < 2, lambda: x[i] * 2, lambda: x[i])
            return i + 1, sluice.cond(
                i > 0, lambda: array.write(i, row), lambda: array.write(0, -row)
            )

        rows = sluice.while_loop(lambda i, _: i < 4, body, (0, tf.TensorArray(x.dtype, 4)))[1]
        return rows.stack(), tf.gradients(rows.stack(), x)[0]

    tf.compat.v1.disable_control_flow_v2()
    try:
        factors = np.float32([[-2], [2], [1], [1]]) * np.ones_like(X)
        assert_same(in_session(program, X), (X * factors, factors))
    finally:
        tf.compat.v1.enable_control_flow_v2()


def test_bodies_inherit_the_callers_scopes():
    seen = {}

    def body(i):
        seen["op"] = (i + 1).op
        seen["queue"] = tf.raw_ops.FIFOQueueV2(component_types=[tf.int32]).op
        return seen["op"].outputs[0]

    def program(x):
        graph = tf.compat.v1.get_default_graph()
        with tf.device("/CPU:0"), graph.container("box"), tf.name_scope("outer"):
            sluice.while_loop(lambda i: i < 2, body, [0], name="steps")
            with tf.compat.v1.colocate_with(x):
                sluice.cond(x > 0, lambda: seen.setdefault("near", x * 2), lambda: x)

    tf.function(program, autograph=False).get_concrete_function(tf.constant(1.0))
    assert seen["op"].name.startswith("outer/steps/")
    assert seen["op"].device == "/device:CPU:0"
    assert seen["queue"].get_attr("container") == b"box"
    assert seen["near"].op.colocation_groups() == [b"loc:@x"]


def test_works_under_autograph_and_records_the_source_line():
    @tf.function
    def program(x):
        def step(total, e):
            if e > 1:
                total += e
            return total

        return sluice.foldl(step, x, 0.0)

    x = tf.constant(X[:, 0])
    assert program(x) == X[2:, 0].sum()
    graph = program.get_concrete_function(x).graph
    (loop,) = (op for op in graph.get_operations() if op.type.endswith("While"))
    line = program.python_function.__code__.co_firstlineno + 7
    assert loop.get_attr("_sluice_source").decode() == f"{__file__}:{line}"


def test_shapes_are_relaxed_with_one_more_trace():
    shapes = []

    def body(i, y):
        shapes.append(y.shape.as_list())
        return i + 1, tf.concat([y, y], 1)

    result = traced(lambda x: sluice.while_loop(lambda i, _: i < 2, body, (0, x))[1], X)
    assert_same(result, np.tile(X, 4))
    assert shapes == [[4, 3], [4, None]]


@pytest.mark.parametrize("call", [eagerly, traced])
def test_zero_rows_give_zero_rows(call):
    empty = tf.zeros([0, 3])
    assert call(lambda x: sluice.scan(tf.add, x, tf.zeros([3])), empty).shape == [0, 3]
    assert call(lambda x: sluice.map_fn(lambda row: row[:2], x), empty).shape == [0, 2]
    assert_same(call(lambda x: sluice.foldr(tf.add, x, tf.ones([3])), empty), np.ones(3, "f"))


def test_zero_rows_of_unknown_width():
    function = tf.function(
        lambda x: (sluice.scan(tf.add, x, tf.reduce_sum(x, 0)), sluice.map_fn(tf.sin, x)),
        input_signature=[tf.TensorSpec([None, None])],
    )
    scanned, mapped = function(tf.zeros([0, 3]))
    assert (scanned.shape, mapped.shape[0]) == ([0, 3], 0)


def test_large_indices_and_limits_do_not_wrap():
    branches = [lambda: 1, lambda: 2, lambda: 3]
    huge = tf.constant(2**32 + 1, tf.int64)
    assert traced(lambda k: sluice.switch_case(k, branches), huge) == 3
    count = lambda n: sluice.while_loop(lambda i: i < 5, lambda i: i + 1, [0], maximum_iterations=n)
    assert traced(count, huge)[0] == 5


def test_seeded_draws_are_independent_and_reproducible():
    def program(p):
        draw = lambda: tf.random.uniform([])
        return draw(), sluice.cond(p, draw, draw), sluice.foldl(lambda a, e: draw(), X, 0.0)

    runs = []
    for _ in range(2):
        tf.random.set_seed(3)
        runs.append([float(v) for v in traced(program, tf.constant(True))])
    tf.random.set_seed(None)
    assert runs[0] == runs[1]
    assert len(set(runs[0])) == 3


@pytest.mark.parametrize("call", [eagerly, traced])
@pytest.mark.parametrize(
    ("flags", "message"), [([True, True], "more than 1"), ([False, False], "None of conditions")]
)
def test_case_checks_its_predicates(call, flags, message):
    program = lambda f: sluice.case([(f[0], lambda: 1), (f[1], lambda: 2)], exclusive=True)
    with pytest.raises(tf.errors.InvalidArgumentError, match=message):
        call(program, tf.constant(flags))


def test_branch_mismatch_lists_every_leaf():
    true = lambda: {"loss": 1.0, "tally": tf.zeros([2], tf.int32), "only": 1}
    false = lambda: {"loss": tf.constant(1.0, tf.float64), "tally": tf.zeros([2], tf.int64)}
    with pytest.raises(TypeError) as caught:
        tf.function(lambda p: sluice.cond(p, true, false))(tf.constant(True))
    for part in (
        'result["loss"]: float32[] in true_fn, float64[] in false_fn',
        'result["tally"]: int32[2] in true_fn, int64[2] in false_fn',
        'result["only"]: int32[] in true_fn, absent in false_fn',
        "tf.cast",
    ):
        assert part in str(caught.value)


def test_iteration_mismatch_lists_every_leaf():
    def step(state):
        return [{"tokens": tf.tile(state["tokens"], [1, 2]), "score": 0}]

    start = [{"tokens": tf.zeros([8, 1], tf.int32), "score": 0.0}]
    invariants = [{"tokens": tf.TensorShape([8, 1]), "score": tf.TensorShape([])}]
    with pytest.raises(ValueError, match="`step`") as caught:
        traced(lambda: sluice.while_loop(lambda _: True, step, start, invariants))
    for part in (
        'loop_vars[0]["tokens"]: int32[8,1] on entry, int32[8,2] after one iteration',
        'loop_vars[0]["score"]: float32[] on entry, int32[] after one iteration',
        "shape invariant (8, None)",
    ):
        assert part in str(caught.value)


@pytest.mark.parametrize("call", [eagerly, traced])
@pytest.mark.parametrize(
    ("mistake", "message"),
    [
        (lambda: sluice.cond(tf.constant([True, False]), int, int), "must be a scalar"),
        (lambda: sluice.cond(True, 1, int), "`true_fn` must be callable"),
        (lambda: sluice.switch_case(0, {0: int, 2: int}), "contiguous"),
        (lambda: sluice.switch_case(0.5, [int]), "must be an integer"),
        (lambda: sluice.while_loop(bool, int, tf.constant(1)), "list or tuple"),
        (lambda: sluice.while_loop(lambda a, b: True, lambda a, b: (a,), (1, 2)), "absent"),
        (lambda: sluice.while_loop(bool, int, [1], checkpoints=0), "at least 1"),
        (lambda: sluice.scan(tf.add, tf.zeros([0])), "needs an `initializer`"),
        (lambda: sluice.scan(tf.add, (tf.zeros([2]), tf.zeros([3]))), "first dimension"),
        (lambda: sluice.map_fn(tf.sin, tf.constant(1.0)), "not scalars"),
        (lambda: sluice.map_fn(tf.sin, X, tf.int32), "float32.3. returned"),
    ],
)
def test_bad_arguments_name_the_cause(call, mistake, message):
    with pytest.raises((TypeError, ValueError), match=message):
        call(mistake)


@pytest.mark.parametrize("stride", [2, 3, 1000, 10**9 + 7, 2**40])
def test_trip_counts_are_exact(stride):
    most = min((2**31 - 1) * stride, 2**63 - 1)
    multiples = np.random.default_rng(0).integers(1, most // stride, 2000) * stride
    distances = np.concatenate([multiples - 1, multiples, multiples + 1, [0, 1, most]])
    found = counting._divided_up(tf.constant(distances), stride)
    np.testing.assert_array_equal(found, -(-distances // stride))
