"""TF1 graphs that are hard to convert, as functions of the placeholders `x`, `p`, `q` and `n`."""

import tensorflow as tf
from legacy.v1_graphs import (
    Cell,
    after,
    build,
    bump,
    counter,
    merge,
    raw,
    read,
    repeat,
    switch,
    v1,
)
from tensorflow.python.framework import function


def enter(value, constant=False):
    return raw.Enter(data=value, frame_name="frame", is_constant=constant)


def wired_loop(initial, iterate):
    """`iterate` takes the Merge of each variable, and returns their next values and the results."""
    merges = [merge(entered, entered) for entered in map(enter, initial)]
    following, results = iterate(*merges)
    for merged, value in zip(merges, following):
        merged[0].op._update_input(1, raw.NextIteration(data=value))
    return [raw.Exit(data=result) for result in results]


def counting(i, n):
    """The loop's predicate, and the next value of its counter."""
    going = raw.LoopCond(input=i < enter(n, True))
    return going, switch(i, going)[1] + enter(1, True)


def exit_side_ops(x, p, q, n):
    def iterate(i, a):
        going, following = counting(i[0], n)
        last, current = switch(a[0], going)
        no, yes = switch(last, enter(p, True))
        invariant = switch(enter(x, True), going)[0]
        return [following, tf.sin(current)], [last, last, merge(-no, yes * a[0])[0], invariant]

    return wired_loop([0, x], iterate)


def variables_without_switch(x, p, q, n):
    def iterate(i, a, b):
        going, following = counting(i[0], n)
        first = tf.cast(a[1], tf.float32)
        total = after(following, lambda: b[0] + a[0] + first)
        return [following, after(following, lambda: tf.sin(a[0])), total], [switch(b[0], going)[0]]

    return wired_loop([0, x, x], iterate)


def loop_with_two_ways_out(x, p, q, n):
    def iterate(i, a):
        running = i[0] < enter(n, True)
        done, a = switch(a[0], running)
        small = a < enter(2.0, True)
        large, a = switch(a, small)
        i = switch(switch(i[0], running)[1], small)[1]
        return [i + enter(1, True), a + a], [done, -large]

    return merge(*wired_loop([0, x], iterate))


def state_shared_by_predicate_and_body(x, p, q, n):
    handle = counter()

    def iterate(a):
        inner, one = enter(handle, True), enter(1.0, True)
        calls = after(after(a[0], lambda: bump(inner, one)), lambda: read(inner))
        last, current = switch(a[0], raw.LoopCond(input=a[0] < calls * enter(0.5, True)))
        return [current + calls], [last + calls]

    return *wired_loop([x], iterate), read(handle)


def effect_in_predicate(x, p, q, n):
    handle = counter()
    test = lambda i: after(after(i, lambda: bump(handle)), lambda: i < n)
    return v1.while_loop(test, lambda i: i + 1, [0]), read(handle)


def loop_over_a_switched_value(x, p, q, n):
    no, yes = switch(x, p)
    steps, value = v1.while_loop(lambda i, a: i < n, lambda i, a: (i + 1, a * 2), [0, yes])
    return merge(no, value)[0], steps


def complementary_comparisons(x, p, q, n):
    below, same, above = (switch(x, test)[1] for test in (n < 2, tf.equal(n, 2), n > 2))
    return merge(below - 1, same * 2, above * 3), merge(switch(x, x > 0)[1], -switch(x, x <= 0)[1])


def effect_in_one_result_of_a_cond(x, p, q, n):
    handle = counter()
    both = v1.cond(p, lambda: (x * 2, after(bump(handle), lambda: x * 3)), lambda: (x, x))
    return both[0], read(handle), both[1], read(handle)


def effect_in_one_result_of_a_loop(x, p, q, n):
    handle = counter()
    step = lambda i, a, b: (i + 1, a * 2, after(after(b, lambda: bump(handle)), lambda: b + 1))
    _, a, b = v1.while_loop(lambda i, a, b: i < n, step, [0, x, x])
    return a, read(handle), b, read(handle)


def effect_before_a_dead_node(x, p, q, n):
    handle = counter()
    no, yes = switch(x, tf.constant(False))
    return merge(no, after(bump(handle), lambda: yes * 2))[0], read(handle)


def trigger_after_a_branch(x, p, q, n):
    handle = counter()
    return after(after(bump(handle, switch(x, p)[1]), raw.ControlTrigger), lambda: read(handle))


def unfed_input_of_another_result(x, p, q, n):
    label = v1.placeholder(tf.float32, [], "label")
    chosen = v1.cond(p, lambda: (x * 2, label * 2), lambda: (x, label))[0]
    step = lambda i, a, b: (i + 1, a * 2, b + label)
    return chosen, v1.while_loop(lambda i, a, b: i < n, step, [0, x, x])[1]


def reference_variables(x, p, q, n):
    variable = raw.VariableV2(shape=[], dtype=tf.float32)
    ready = raw.IsVariableInitialized(ref=variable)
    start = v1.cond(ready, lambda: variable + 0.0, lambda: v1.assign(variable, x) + 0.0)
    add = lambda a: v1.assign_add(variable, after(a, lambda: tf.identity(a)))
    step = lambda i, a: v1.cond(q, lambda: add(a) * 0.1, lambda: a)
    variable = after(start, lambda: raw.RefIdentity(input=variable))
    return repeat(n, step, start), variable + 0.0


def varying_resource(x, p, q, n):
    first, second = counter(), raw.VarHandleOp(dtype=tf.float32, shape=[], shared_name="second")
    with tf.control_dependencies([raw.AssignVariableOp(resource=second, value=x)]):
        swapped = v1.while_loop(
            lambda i, a, b: i < n, lambda i, a, b: (i + 1, b, a), [0, first, second]
        )
    return read(swapped[1])


def growing_variable(x, p, q, n):
    return v1.while_loop(
        lambda i, a: i < n,
        lambda i, a: (i + 1, tf.concat([a, a], 0)),
        [0, tf.stack([x])],
        [tf.TensorShape([]), tf.TensorShape([None])],
    )[1]


def rnn_gradient_in_a_cond(x, p, q, n):
    def rnn():
        inputs = tf.reshape(tf.range(16.0) / 9, [2, 4, 2])
        lengths = tf.stack([n, 4])
        return tf.reduce_sum(v1.nn.dynamic_rnn(Cell(weights), inputs, lengths, dtype=tf.float32)[0])

    weights = tf.fill([4, 2], x)
    return tf.gradients(v1.cond(p, rnn, lambda: x * x), x)


def halve_or_add(a):
    return v1.cond(a > 1, lambda: a / 2, lambda: repeat(2, lambda i, b: b + 1, a))


def calls(x, p, q, n):
    inner = function.Defun(tf.float32, func_name="inner")(halve_or_add)
    outer = function.Defun(tf.float32, func_name="outer")(lambda a: inner(a) * 2)
    cases = raw.Case(branch_index=n, input=[x], Tout=[tf.float32], branches=[outer, inner])
    return inner(x), outer(x), cases, raw.PartitionedCall(args=[x], Tout=[tf.float32], f=outer)


def race(x, p, q, n):
    return merge(switch(x, p)[1] * 2, switch(x, q)[1] * 3)[0]


def exit_in_every_iteration(x, p, q, n):
    return wired_loop([0], lambda i: ([counting(i[0], n)[1]], [i[0]]))


def variable_that_stops_early(x, p, q, n):
    def iterate(i, a):
        going, following = counting(i[0], n)
        last, current = switch(a[0], going)
        return [following, switch(current, enter(p, True))[1]], [last]

    return wired_loop([0, x], iterate)


def edge_across_frames(x, p, q, n):
    return raw.Exit(data=enter(x, True) + x)


def nest_of_conds(depth):
    graph_def, _ = build(lambda x, p, q, n: x)
    attr = {"T": v1.AttrValue(type=1)}
    add = lambda name, op, *inputs, **more: graph_def.node.add(
        name=name, op=op, input=inputs, attr=attr | more
    )
    value = "x"
    for level in range(depth):
        add(f"less{level}", "Less", value, "x")
        add(f"switch{level}", "Switch", value, f"less{level}")
        value = add(f"sin{level}", "Sin", f"switch{level}:0").name
    for level in reversed(range(depth)):
        value = add(f"merge{level}", "Merge", value, f"switch{level}:1", N=v1.AttrValue(i=2)).name
    return graph_def
