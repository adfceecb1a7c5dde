"""Seeded generators of TF1 programs and hand-wired graphs."""

import random

import tensorflow as tf
from legacy.v1_graphs import after, build, bump, counter, merge, raw, read, repeat, switch, v1


class _Program:
    """Nests tf.cond and tf.while_loop around arithmetic and, if asked, effects."""

    def __init__(self, rng, flags, count, effects):
        self.rng, self.flags, self.count, self.effects = rng, flags, count, effects
        if effects:
            self.resource = counter()
            self.reference = raw.VariableV2(shape=[], dtype=tf.float32)

    def predicate(self, values):
        pick = self.rng.choice
        return pick(
            [
                lambda: pick(self.flags),
                lambda: pick(values) > 0.37,
                lambda: tf.logical_not(pick(self.flags)),
                lambda: tf.logical_and(pick(self.flags), pick(values) < 0.61),
                lambda: tf.constant(2) > pick([1, 3]),
            ]
        )()

    def block(self, values, depth):
        values = list(values)
        for _ in range(self.rng.randint(1, 2)):
            values.append(self.statement(values, depth))
        return values[-1] + 0.5 * self.rng.choice(values)

    def statement(self, values, depth):
        a, b = self.rng.choice(values), self.rng.choice(values)
        inner = lambda *more: self.block([*values, *more], depth - 1)
        kinds = (
            ["math"] + ["effect"] * self.effects + ["cond", "pair", "loop", "scan"] * (depth > 0)
        )
        match self.rng.choice(kinds):
            case "math":
                return self.rng.choice([tf.sin, tf.tanh])(a) * tf.cos(b)
            case "effect" if self.rng.random() < 0.5:
                return after(after(a, lambda: bump(self.resource)), lambda: a + 0.1)
            case "effect":
                one = after(a, lambda: tf.constant(1.0))
                return after(v1.assign_add(self.reference, one, use_locking=True), lambda: a - 0.1)
            case "cond":
                return v1.cond(self.predicate(values), inner, inner)
            case "pair":
                both = v1.cond(self.predicate(values), lambda: (inner(), a), lambda: (b, inner()))
                return both[0] if self.rng.random() < 0.3 else both[0] * tf.cos(both[1])
            case "loop":
                return repeat(self.rng.choice([self.count, 2]), lambda i, c: tf.sin(inner(c)), a)
        return tf.reduce_sum(tf.scan(lambda c, d: tf.sin(inner(c, d)), tf.stack([a, b]), a))


def nested_program(seed):
    """A graph, and the fetches to run in turn. Later fetches show the effects of earlier ones."""
    rng = random.Random(seed)
    effects, differentiate = rng.random() < 0.5, rng.random() < 0.5

    def program(x, p, q, n):
        maker = _Program(rng, [p, q], n, effects)
        results = [maker.block([x, tf.cos(x)], rng.randint(1, 3))]
        if differentiate:
            results += tf.gradients(results[0] + x, x)
        if effects:
            raw.Assign(ref=maker.reference, value=0.0, name="reset")
            results += [read(maker.resource), maker.reference + 0.0]
        return results

    graph_def, fetches = build(program)
    for node in graph_def.node:
        if node.name == "init":
            node.input.append("^reset")
    return graph_def, fetches


def wired_program(seed):
    """Switch and Merge in any arrangement in which no Merge can get two live inputs."""
    rng = random.Random(seed)

    def program(x, p, q, n):
        # Each value goes with the feeds, of the four, in which it is live.
        everywhere = frozenset(range(4))
        flags = [(p, {0, 1}), (q, {0, 2}), (~p, {2, 3}), (p & q, {0}), (p | ~q, {0, 1, 3})]
        flags.append((tf.identity(q), {0, 2}))
        values = [(x, everywhere)]
        for _ in range(rng.randint(4, 14)):
            (a, where), (b, other) = rng.choice(values[-4:]), rng.choice(values)
            apart = [value for value in values if not value[1] & where]
            match rng.choice(["switch", "math", "wait", "merge", "merge"]):
                case "merge" if apart:
                    b, other = rng.choice(apart)
                    value, index = merge(a, b)
                    values.append((value + tf.cast(index, tf.float32), where | other))
                case "math":
                    values.append((tf.sin(a) + b, where & other))
                case "wait":
                    values.append((after(b + 1, lambda a=a: a * 2), where & other))
                case _:
                    flag, holds = rng.choice(flags)
                    no, yes = switch(a, flag)
                    values += [(no - 1, where - holds), (yes * 3, where & holds)]
        return [x, *(value for value, where in values[-4:] if where)]

    return build(program)
