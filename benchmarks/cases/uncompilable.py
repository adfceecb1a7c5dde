"""Loops that XLA cannot compile: strings, lookups, and shapes that grow or shrink."""

from typing import Any

import numpy as np
import tensorflow as tf

from benchmarks.cases.registry import Program, Random, algorithm

SUITE = ["uncompilable"]
SCALAR, VECTOR = tf.TensorShape([]), tf.TensorShape([None])


def lookup_table(keys: list[str]) -> tf.lookup.StaticHashTable:
    positions = tf.lookup.KeyValueTensorInitializer(keys, tf.range(len(keys)))
    return tf.lookup.StaticHashTable(positions, default_value=-1)


def random_text(random: Random, letters: str, length: int) -> str:
    return "".join(letters[i] for i in random.integers(len(letters), length))


@algorithm(SUITE, (200,), (2000,))
def wordpiece(random: Random, length: int) -> Program:
    """Splits text into the longest pieces that a vocabulary holds."""
    pieces = {random_text(random, "abcdef", size) for size in (2, 3, 4) for _ in range(60)}
    table = lookup_table(sorted(pieces | set("abcdef")))

    def run(cf: Any, xp: Any, text: Any) -> Any:
        def next_token(start: Any, tokens: Any) -> Any:
            piece_id = lambda size: table.lookup(tf.strings.substr(text, start, size))
            (size,) = cf.while_loop(lambda size: piece_id(size) < 0, lambda size: (size - 1,), (4,))
            return start + size, tokens.write(tokens.size(), piece_id(size))

        tokens = tf.TensorArray(tf.int32, 0, dynamic_size=True, element_shape=[])
        is_left = lambda start, _: start < tf.strings.length(text)
        return cf.while_loop(is_left, next_token, (0, tokens))[1].stack()

    return Program(run, [random_text(random, "abcdef", length)])


@algorithm(SUITE, (300,), (3000,))
def run_length_encoding(random: Random, length: int) -> Program:
    def run(cf: Any, xp: Any, text: Any) -> Any:
        def step(i: Any, count: Any, encoded: Any) -> Any:
            letter = tf.strings.substr(text, i, 1)
            count, encoded = cf.cond(
                letter == tf.strings.substr(text, i + 1, 1),
                lambda: (count + 1, encoded),
                lambda: (1, tf.strings.join([encoded, tf.strings.as_string(count), letter])),
            )
            return i + 1, count, encoded

        return cf.while_loop(lambda i, *_: i < tf.strings.length(text), step, (0, 1, ""))[2]

    return Program(run, [random_text(random, "aab", length)])


@algorithm(SUITE, (300,), (3000,))
def ngram_scoring(random: Random, length: int) -> Program:
    """Scores a sentence word by word, backing off from bigrams to a flat penalty."""
    words = np.array([f"w{i}" for i in range(40)])
    table = lookup_table([f"{a} {b}" for a in words for b in words[::2]])

    def run(cf: Any, xp: Any, sentence: Any, scores: Any) -> Any:
        def step(state: Any, word: Any) -> Any:
            previous, total = state
            row = table.lookup(previous + " " + word)
            return word, total + cf.cond(row >= 0, lambda: scores[row], lambda: -5.0)

        return cf.foldl(step, sentence, (tf.constant("w0"), tf.constant(0.0)))[1]

    return Program(run, [words[random.integers(40, length)], -random.uniform(800)])


@algorithm(SUITE, (100, 16), (400, 128))
def growing_cache_decoding(random: Random, steps: int, width: int) -> Program:
    """Attention over a cache that gains a row in each step."""

    def run(cf: Any, xp: Any, projection: Any, start: Any) -> Any:
        def step(x: Any, cache: Any) -> Any:
            attention = tf.nn.softmax(tf.matmul(x, cache, transpose_b=True) / width**0.5)
            x = tf.tanh((x + attention @ cache) @ projection)
            return x, tf.concat([cache, x], 0)

        return cf.while_loop(
            lambda _, cache: tf.shape(cache)[0] < steps,
            step,
            (start, start),
            shape_invariants=(start.shape, tf.TensorShape([None, width])),
        )[1]

    return Program(run, [random.weights(width, width) / 2, random.normal(1, width)])


@algorithm(SUITE, (1000,), (10000,))
def prime_sieve(random: Random, limit: int) -> Program:
    def run(cf: Any, xp: Any, candidates: Any) -> Any:
        def step(candidates: Any, primes: Any) -> Any:
            survivors = tf.boolean_mask(candidates, candidates % candidates[0] != 0)
            return survivors, tf.concat([primes, candidates[:1]], 0)

        return cf.while_loop(
            lambda candidates, _: tf.size(candidates) > 0,
            step,
            (candidates, tf.zeros([0], tf.int32)),
            shape_invariants=(VECTOR, VECTOR),
        )[1]

    return Program(run, [np.arange(2, limit, dtype=np.int32)])


@algorithm(SUITE, (100,), (1500,))
def non_max_suppression(random: Random, count: int) -> Program:
    """Keeps the first box, drops those that overlap it, and repeats."""

    def run(cf: Any, xp: Any, boxes: Any) -> Any:
        def step(kept: Any, boxes: Any) -> Any:
            best, rest = boxes[0], boxes[1:]
            sides = tf.minimum(best[2:], rest[:, 2:]) - tf.maximum(best[:2], rest[:, :2])
            overlap = tf.reduce_prod(tf.maximum(sides, 0.0), 1)
            return kept + 1, tf.boolean_mask(rest, overlap < 0.0005)

        return cf.while_loop(
            lambda _, boxes: tf.shape(boxes)[0] > 0,
            step,
            (0, boxes),
            shape_invariants=(SCALAR, tf.TensorShape([None, 4])),
        )[0]

    corners = random.uniform(count, 2)
    return Program(run, [np.concatenate([corners, corners + np.float32(0.05)], 1)])
