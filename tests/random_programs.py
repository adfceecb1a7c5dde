"""Seeded random nests of cond, switch_case, while_loop and scan, and ways to transform them.

A program maps a vector to a vector. It takes its control flow from a namespace, so the same
program runs on Sluice and, as the reference, on plain Python statements in eager mode.
"""

import random

import numpy as np
import tensorflow as tf

WIDTH = 3
ROWS = 3


class Python:
    """Control flow as Python statements."""

    @staticmethod
    def cond(pred, true_fn, false_fn):
        return true_fn() if pred else false_fn()

    @staticmethod
    def switch_case(index, branches):
        return branches[int(index) if 0 <= index < len(branches) else -1]()

    @staticmethod
    def while_loop(cond, body, state, maximum_iterations=None, checkpoints=None):
        steps = 0
        while steps != maximum_iterations and cond(*state):
            state, steps = body(*state), steps + 1
        return state

    @staticmethod
    def scan(fn, elems, state, reverse=False, checkpoints=None):
        states = []
        for row in tf.unstack(elems)[:: -1 if reverse else 1]:
            state = fn(state, row)
            states.append(state)
        return tf.stack(states[:: -1 if reverse else 1])

    @staticmethod
    def map_fn(fn, elems):
        return tf.stack([fn(row) for row in tf.unstack(elems)])


class _Rows:
    """Stands in for a TensorArray in the reference, where forward mode cannot pass one."""

    def __init__(self, rows):
        self._rows = rows

    def write(self, index, row):
        return _Rows([row if k == index else old for k, old in enumerate(self._rows)])

    def read(self, index):
        return self._rows[int(index)]

    def stack(self):
        return tf.stack(self._rows)


def _array(flow, size):
    if flow is Python:
        return _Rows([tf.zeros([WIDTH], tf.float64)] * size)
    return tf.TensorArray(tf.float64, size, element_shape=[WIDTH], clear_after_read=False)


def _small_integer(vector, below):
    """Depends on the data, and stays the same under small changes of it."""
    return tf.cast(tf.floor(tf.abs(vector[0] + 0.37) * 7.3), tf.int32) % below


def _table(a, b):
    return tf.stack([a, b, a * b, tf.sin(a)])


class Program:
    """`program(flow, x)` gives a vector. Each part is a function of (flow, scope).

    A scope is the list of vectors that a part may use, the innermost state last.
    """

    def __init__(self, seed, depth=2):
        self._random = random.Random(seed)
        numbers = np.random.default_rng(seed)
        self._matrix = tf.constant(numbers.normal(size=[WIDTH, WIDTH]) * 0.7)
        self.variable = tf.Variable(numbers.normal(size=[4, WIDTH]))
        self.inputs = tf.constant(numbers.normal(size=[ROWS, WIDTH]))
        self.direction = tf.constant(numbers.normal(size=[WIDTH]))
        self._root, self.text = self._construct(depth)

    def __call__(self, flow, x):
        return self._root(flow, [x, tf.cos(x)])

    def _pick(self):
        place = self._random.randrange(100)
        return lambda scope: scope[place % len(scope)]

    def _part(self, depth):
        if depth == 0 or self._random.random() < 0.3:
            return self._leaf()
        inner, inner_text = self._construct(depth)
        if self._random.random() < 0.5:
            return inner, inner_text
        after, text = self._leaf()
        return lambda flow, s: after(flow, [*s, inner(flow, s)]), f"{text}({inner_text})"

    def _leaf(self):
        other = self._pick()
        leaves = {
            "product": lambda a, b: tf.sin(a * b) + 0.3 * a,
            "quotient": lambda a, b: a / (1.5 + tf.square(b)),
            "matmul": lambda a, b: tf.tanh(tf.matmul(a[None], self._matrix)[0] + b),
            "concat": lambda a, b: tf.concat([a[1:], b[:1]], 0) * 0.9,
            "mean": lambda a, b: tf.tanh(a - tf.reduce_mean(a * b)),
            "lookup": lambda a, b: tf.cos(tf.gather(self.variable, _small_integer(b, 4)) * a),
            "variable": lambda a, b: tf.tanh(tf.reduce_sum(self.variable * a, 0) + b),
            "element": lambda a, b: tf.sin(a * b[_small_integer(a, WIDTH)]),
            "other": lambda a, b: b,
            "constant": lambda a, b: self._matrix[0],
        }
        name = self._random.choice(list(leaves))
        return lambda flow, s: leaves[name](s[-1], other(s)), name

    def _construct(self, depth):
        makers = [self._cond, self._guard, self._switch, self._counted, self._until]
        makers += [self._rows, self._scan, self._map, self._recorded]
        make = self._random.choice(makers)
        parts = []

        def part():
            function, text = self._part(depth - 1)
            parts.append(text)
            return function

        function = make(part, self._pick())
        return function, f"{make.__name__[1:]}[{', '.join(parts)}]"

    def _keywords(self):
        return {"checkpoints": 2} if self._random.random() < 0.15 else {}

    def _cond(self, part, other):
        first, second = part(), part()
        return lambda flow, s: flow.cond(
            s[-1][1] > other(s)[2] - 0.1, lambda: first(flow, s), lambda: second(flow, s)
        )

    def _guard(self, part, other):
        """Each branch gives NaN on the inputs of the other."""
        inner = part()

        def guard(flow, s):
            level = s[-1][0] + 0.05
            positive = lambda: inner(flow, [*s, tf.sqrt(level) * other(s)])
            return flow.cond(level > 0, positive, lambda: tf.math.log(-level) * 0.2 * s[-1])

        return guard

    def _switch(self, part, other):
        branches = [part() for _ in range(3)]
        return lambda flow, s: flow.switch_case(
            _small_integer(other(s), 5) - 1, [lambda b=b: b(flow, s) for b in branches]
        )

    def _trip_count(self, other):
        fixed = self._random.choice([None, None, 0, 1, 2, 3])
        return lambda s: _small_integer(other(s), 4) if fixed is None else fixed

    def _counted(self, part, other):
        step, count, keywords = part(), self._trip_count(other), self._keywords()

        def counted(flow, s):
            n = count(s)
            body = lambda i, a, b: (i + 1, step(flow, [*s, b, a]), a * tf.cast(i, tf.float64) * 0.3)
            state = (tf.constant(0), s[-1], other(s))
            i, a, b = flow.while_loop(lambda i, *_: i < n, body, state, **keywords)
            return a + b * tf.cast(i, tf.float64) * 0.2

        return counted

    def _until(self, part, other):
        """One more iteration would take the root of a negative number."""
        step, keywords = part(), self._keywords()
        keywords["maximum_iterations"] = self._random.choice([None, 2, 6])

        def until(flow, s):
            def body(fuel, a):
                a = step(flow, [*s, a * tf.sqrt(fuel)])
                return fuel - 0.5 - 0.2 * tf.sin(a[0]), a

            state = (0.8 + tf.sin(3 * other(s)[1]), s[-1])
            fuel, a = flow.while_loop(lambda fuel, _: fuel > 0, body, state, **keywords)
            return a + fuel

        return until

    def _rows(self, part, other):
        step, count, keywords = part(), self._trip_count(other), self._keywords()
        read = self._random.choice([lambda x, t: x[t], tf.gather, lambda x, t: x[-1 - t]])

        def rows(flow, s):
            table, n = _table(s[-1], other(s)), count(s)

            def body(t, h):
                driven = tf.matmul(read(table, t)[None], self._matrix)[0]
                return t + 1, step(flow, [*s, read(table, t), tf.tanh(h + driven)])

            return flow.while_loop(lambda t, _: t < n, body, (tf.constant(0), s[0]), **keywords)[1]

        return rows

    def _scan(self, part, other):
        step, keywords = part(), self._keywords()
        keywords["reverse"] = self._random.random() < 0.3

        def scan(flow, s):
            fn = lambda h, row: step(flow, [*s, row, h + row])
            states = flow.scan(fn, _table(s[-1], other(s))[:3], s[0], **keywords)
            return states[0] * 0.5 + tf.reduce_mean(tf.sin(states), 0)

        return scan

    def _map(self, part, other):
        step = part()
        return lambda flow, s: tf.reduce_mean(
            flow.map_fn(lambda row: step(flow, [*s, row]), _table(s[-1], other(s))[1:3]), 0
        )

    def _recorded(self, part, other):
        """Writes a TensorArray, in some iterations only, and reads what it wrote earlier."""
        step, count = part(), self._trip_count(other)
        is_conditional = self._random.random() < 0.5

        def recorded(flow, s):
            def body(i, array):
                row = step(flow, [*s, array.read(i)])
                write = lambda: array.write(i + 1, row)
                if is_conditional:
                    return i + 1, flow.cond(row[0] < 0.4, write, lambda: array)
                return i + 1, write()

            n, state = count(s), (tf.constant(0), _array(flow, 4).write(0, s[-1]))
            array = flow.while_loop(lambda i, _: i < n, body, state)[1]
            return tf.reduce_sum(array.stack() * [[0.1], [0.2], [0.3], [0.4]], 0)

        return recorded


def _dense(derivative, like):
    return tf.zeros_like(like) if derivative is None else tf.convert_to_tensor(derivative)


def reverse(program, f):
    """The gradient of a weighted sum of `f`, with that for the variable folded in."""

    def gradient(x):
        with tf.GradientTape() as tape:
            tape.watch(x)
            loss = tf.reduce_sum(f(x) * program.direction + 0 * x)
        by_x, by_variable = tape.gradient(loss, [x, program.variable])
        weights = tf.constant([[1.0], [-0.7], [0.4], [1.3]], tf.float64)
        return _dense(by_x, x) + tf.reduce_sum(_dense(by_variable, program.variable) * weights, 0)

    return gradient


def forward(program, f):
    def tangent(x):
        directions = [program.direction + 0 * tf.stop_gradient(x), tf.ones_like(program.variable)]
        with tf.autodiff.ForwardAccumulator([x, program.variable], directions) as accumulator:
            y = f(x)
        return _dense(accumulator.jvp(y), y)

    return tangent


def jacobian(program, f):
    def matrix(x):
        with tf.GradientTape() as tape:
            tape.watch(x)
            y = f(x) + 0 * x
        return tape.jacobian(y, x)

    return matrix


def batched(program, f):
    """Runs `f` on several rows that depend on `x`, and sums the results with weights."""

    def combined(x):
        results = tf.vectorized_map(f, x + program.inputs)
        return tf.tensordot(tf.range(1, ROWS + 1, dtype=tf.float64), results, 1)

    return combined


def _eager_batched(program, f):
    return lambda x: sum((k + 1.0) * f(x + row) for k, row in enumerate(program.inputs))


def _eager_jacobian(program, f):
    def matrix(x):
        with tf.GradientTape(persistent=True) as tape:
            tape.watch(x)
            entries = tf.unstack(f(x) + 0 * x)
        return tf.stack([_dense(tape.gradient(entry, x), x) for entry in entries])

    return matrix


def _eager_forward(program, f):
    """The gradient of a gradient by its cotangent. An eager accumulator traces each op it meets."""

    def tangent(x):
        probe = tf.ones([WIDTH], tf.float64)
        with tf.GradientTape() as outer:
            outer.watch(probe)
            with tf.GradientTape() as tape:
                tape.watch(x)
                y = f(x) + 0 * x
            by_x, by_variable = tape.gradient(y, [x, program.variable], probe)
            along = tf.reduce_sum(_dense(by_x, x) * program.direction)
            along += tf.reduce_sum(_dense(by_variable, program.variable))
        return _dense(outer.gradient(along, probe), probe)

    return tangent


# Each transformation, and its counterpart for the reference.
TRANSFORMS = {
    "reverse": (reverse, reverse),
    "forward": (forward, _eager_forward),
    "batched": (batched, _eager_batched),
    "jacobian": (jacobian, _eager_jacobian),
}


def check(flow, program, transforms, jit_compile):
    """Compares the program under `transforms`, innermost first, with the reference."""
    actual, expected = (lambda x: program(flow, x)), (lambda x: program(Python, x))
    for name in transforms:
        actual = TRANSFORMS[name][0](program, actual)
        expected = TRANSFORMS[name][1](program, expected)
    traced = tf.function(actual, autograph=False, jit_compile=jit_compile)
    for x in program.inputs[:2]:
        want = expected(x).numpy()
        assert np.all(np.isfinite(want))
        np.testing.assert_allclose(traced(x), want, rtol=1e-7, atol=1e-9, err_msg=program.text)
