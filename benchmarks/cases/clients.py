"""Whole programs that know nothing of Sluice, for timing `enable()` as the only change."""

import tempfile
from typing import Any

import keras
import tensorflow as tf

from benchmarks.cases.registry import Program, Random, algorithm

SUITE = ["clients"]


def training_step(layers: list[keras.Layer], inputs: list[Any]) -> Program:
    """One Adam step. Returns the loss before it, so that first calls can be compared."""
    model = keras.Sequential([keras.Input(inputs[0].shape[1:]), *layers, keras.layers.Dense(1)])
    model.compile(keras.optimizers.Adam(), "mse", jit_compile=False)
    model.optimizer.build(model.trainable_variables)
    return Program(lambda cf, xp, x, y: model.train_step((x, y))["loss"], inputs)


def sequences(random: Random, batch: int) -> list[Any]:
    return [random.normal(batch, 100, 32), random.normal(batch, 1)]


@algorithm(SUITE, (8,), (256,))
def keras_lstm(random: Random, batch: int) -> Program:
    keras.utils.set_random_seed(0)
    return training_step([keras.layers.LSTM(64)], sequences(random, batch))


@algorithm(SUITE, (8,), (256,))
def keras_gru(random: Random, batch: int) -> Program:
    keras.utils.set_random_seed(0)
    return training_step([keras.layers.GRU(64)], sequences(random, batch))


@algorithm(SUITE, (64,))
def keras_without_control_flow(random: Random, batch: int) -> Program:
    keras.utils.set_random_seed(0)
    layers = [keras.layers.Dense(256, "relu") for _ in range(4)]
    return training_step(layers, [random.normal(batch, 256), random.normal(batch, 1)])


@algorithm(SUITE, (32,))
def saved_rnn(random: Random, width: int) -> Program:
    """A model that stock TensorFlow traced and saved, loaded again."""
    module = tf.Module()
    module.wx, module.wh = (tf.Variable(random.weights(width, width)) for _ in range(2))

    def encode(xs: tf.Tensor) -> tf.Tensor:
        step = lambda h, x: tf.tanh(x @ module.wx + h @ module.wh)
        return tf.scan(step, xs, tf.zeros([1, width]))

    module.encode = tf.function(encode, input_signature=[tf.TensorSpec([None, 1, width])])
    with tempfile.TemporaryDirectory() as folder:
        tf.saved_model.save(module, folder)
        loaded = tf.saved_model.load(folder)
    return Program(lambda cf, xp, xs: loaded.encode(xs), [random.normal(300, 1, width)])
