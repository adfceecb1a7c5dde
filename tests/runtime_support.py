"""Runs TensorFlow's own loops and conditionals on Sluice's kernels, and sees how they ran."""

import collections
import contextlib

import tensorflow as tf
from tf_sluice.library import native


@contextlib.contextmanager
def adopting():
    native.set_enabled(True)
    try:
        yield
    finally:
        native.set_enabled(False)


@contextlib.contextmanager
def compiling_at_once(is_on=True):
    native.set_compile_at_once(is_on)
    try:
        yield
    finally:
        native.set_compile_at_once(False)


@contextlib.contextmanager
def recording():
    records = []
    native.start_recording()
    try:
        yield records
    finally:
        records += native.stop_recording()


def kernel_runs(records):
    return sum((collections.Counter(r["kernel_runs"]) for r in records), collections.Counter())


def adopted(function, **options):
    traced = tf.function(function, autograph=False, **options)

    def call(*arguments):
        with adopting():
            return traced(*arguments)

    return call


def repeat(count, step, *state, **options):
    def body(i, *state):
        return i + 1, *tf.nest.flatten(step(i, *state))

    return tf.while_loop(lambda i, *_: i < count, body, (0, *state), **options)[1:]
