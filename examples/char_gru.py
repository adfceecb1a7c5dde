"""Trains a character-level GRU on a text file, samples from it, and times Sluice against stock.

The model is written once against `cf`, which is either `tf_sluice` or `tensorflow`.
"""

import argparse
import collections
import functools
import os
import pathlib
import statistics
import sys
import time
from collections.abc import Callable
from types import ModuleType
from typing import Any

os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "3")

import numpy as np
import tensorflow as tf
import tf_sluice as sluice

BATCH, WINDOW, EMBEDDING, WIDTH = 8, 64, 32, 96
MAX_CHARACTERS, MAX_ALPHABET = 5_000_000, 256
PROMPT_LENGTH, SAMPLE_LENGTH, TEMPERATURE = 16, 400, 0.6


def read_text(path: pathlib.Path | None) -> str:
    """The start of a UTF-8 file, or else the prose of this project's documentation."""
    if path is None:
        root = pathlib.Path(__file__).parent.parent
        pages = sorted([*root.glob("README.md"), *root.glob("docs/*.md")])
        lines = [line for page in pages for line in page.read_text("utf-8").splitlines(True)]
        return "".join(line for line in lines if not line.startswith("|"))
    try:
        with path.open(encoding="utf-8-sig") as file:
            text = file.read(MAX_CHARACTERS)
    except OSError as error:
        sys.exit(f"Cannot read {path}: {error.strerror}.")
    except UnicodeDecodeError:
        sys.exit(f"{path} is not UTF-8 text.")
    if "\0" in text:
        sys.exit(f"{path} is not text: it holds NUL bytes.")
    if len(text) <= WINDOW:
        sys.exit(f"{path} has {len(text)} characters. Training needs more than {WINDOW}.")
    return text


def encode(text: str) -> tuple[list[str], np.ndarray]:
    """The alphabet, and each character's place in it. Rare and unprintable ones share place 0."""
    counts = collections.Counter(c for c in text if c.isprintable() or c in "\n\t")
    alphabet = ["?"] + [character for character, _ in counts.most_common(MAX_ALPHABET - 1)]
    places = {character: place for place, character in enumerate(alphabet)}
    return alphabet, np.array([places.get(character, 0) for character in text], np.int32)


class CharGru(tf.Module):
    def __init__(self, alphabet_size: int, random: np.random.Generator) -> None:
        def weights(*shape: int) -> tf.Variable:
            return tf.Variable(random.normal(0, shape[0] ** -0.5, shape), dtype=tf.float32)

        self.embedding = weights(alphabet_size, EMBEDDING)
        self.input_kernel = weights(EMBEDDING, 3 * WIDTH)
        self.state_kernel = weights(WIDTH, 3 * WIDTH)
        self.bias = tf.Variable(tf.zeros([3 * WIDTH]))
        self.readout = weights(WIDTH, alphabet_size)

    def step(self, state: tf.Tensor, x: tf.Tensor) -> tf.Tensor:
        xz, xr, xn = tf.split(x @ self.input_kernel + self.bias, 3, 1)
        hz, hr, hn = tf.split(state @ self.state_kernel, 3, 1)
        keep = tf.sigmoid(xz + hz)
        return keep * state + (1 - keep) * tf.tanh(xn + tf.sigmoid(xr + hr) * hn)

    def loss_and_gradients(self, cf: ModuleType, windows: tf.Tensor) -> Any:
        """Predicts each row of `windows`, which is [time, batch], from the rows before it."""
        with tf.GradientTape() as tape:
            inputs = tf.gather(self.embedding, windows[:-1])
            states = cf.scan(self.step, inputs, tf.zeros([BATCH, WIDTH]))
            logits = states @ self.readout
            loss = tf.reduce_mean(
                tf.nn.sparse_softmax_cross_entropy_with_logits(windows[1:], logits)
            )
        return loss, [tf.convert_to_tensor(g) for g in tape.gradient(loss, self.variables)]

    def sample(self, cf: ModuleType, prompt: tf.Tensor, noise: tf.Tensor) -> tf.Tensor:
        """Continues `prompt`. Adding Gumbel `noise` makes the arg-max a draw from the softmax."""

        def extend(i: tf.Tensor, state: tf.Tensor, text: tf.TensorArray) -> Any:
            def draw() -> tf.Tensor:
                return tf.argmax((state @ self.readout)[0] / TEMPERATURE + noise[i], 0, tf.int32)

            character = cf.cond(i < tf.size(prompt), lambda: prompt[i], draw)
            state = self.step(state, tf.gather(self.embedding, [character]))
            return i + 1, state, text.write(i, character)

        start = (0, tf.zeros([1, WIDTH]), tf.TensorArray(tf.int32, SAMPLE_LENGTH))
        return cf.while_loop(lambda i, *_: i < SAMPLE_LENGTH, extend, start)[2].stack()


def train(model: CharGru, next_batch: Callable[[], np.ndarray], steps: int) -> None:
    optimizer = tf.keras.optimizers.Adam(5e-3)

    @tf.function
    def train_step(windows: tf.Tensor) -> tf.Tensor:
        loss, gradients = model.loss_and_gradients(sluice, windows)
        optimizer.apply_gradients(zip(gradients, model.variables))
        return loss

    start, losses = time.perf_counter(), []
    for step in range(1, steps + 1):
        losses.append(float(train_step(next_batch())))
        if step in (1, steps) or step % max(steps // 10, 1) == 0:
            elapsed = time.perf_counter() - start
            print(
                f"step {step:5}/{steps}  loss {np.mean(losses):.3f}  {elapsed:5.1f} s", flush=True
            )
            losses.clear()


def race(title: str, job: Callable[..., Any], *arguments: tf.Tensor) -> Any:
    """Runs `job` on stock and on Sluice in turns, checks that they agree, and prints the times."""
    functions = [tf.function(functools.partial(job, cf)) for cf in (tf, sluice)]
    times: list[list[float]] = [[], []]
    for _ in range(40):
        results = []
        for function, samples in zip(functions, times):
            start = time.perf_counter()
            results.append(function(*arguments))
            samples.append(time.perf_counter() - start)
    for expected, actual in zip(*map(tf.nest.flatten, results)):
        np.testing.assert_allclose(actual, expected, rtol=1e-3, atol=1e-5)
    stock, ours = (1e3 * statistics.median(samples) for samples in times)
    print(f"{title:20} stock {stock:6.2f} ms   Sluice {ours:6.2f} ms", end="   ")
    print(f"{stock / ours:4.1f}x, same values")
    return results[1]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("file", nargs="?", type=pathlib.Path, help="default: this project's docs")
    parser.add_argument("--steps", type=int, default=1000, help="default: %(default)s")
    arguments = parser.parse_args()
    if arguments.steps < 1:
        parser.error("--steps must be at least 1")

    alphabet, text = encode(read_text(arguments.file))
    print(f"Training a GRU on {len(text):,} characters of {arguments.file or 'the documentation'}")
    random = np.random.default_rng(0)
    model = CharGru(len(alphabet), random)

    def next_batch() -> np.ndarray:
        return text[
            np.arange(WINDOW + 1)[:, None] + random.integers(len(text) - WINDOW, size=BATCH)
        ]

    train(model, next_batch, arguments.steps)

    print()
    race("Loss and gradients", model.loss_and_gradients, tf.constant(next_batch()))
    noise = tf.constant(random.gumbel(size=(SAMPLE_LENGTH, len(alphabet))), tf.float32)
    sample = race("Sampling", model.sample, tf.constant(text[:PROMPT_LENGTH]), noise)
    print("\nA sample:\n\n" + "".join(alphabet[place] for place in sample.numpy()))


if __name__ == "__main__":
    main()
