"""Libraries that know nothing of Sluice give stock's values under `enable()`."""

import contextlib
import json
import os
import pathlib
import socket
import subprocess
import sys

import keras
import numpy as np
import pytest
import tensorflow as tf
import tf_sluice as sluice
from product.kernels import observe

pytestmark = pytest.mark.filterwarnings("ignore:Layer .* was passed an input with a mask")

tf.config.set_logical_device_configuration(
    tf.config.list_physical_devices("CPU")[0], [tf.config.LogicalDeviceConfiguration()] * 2
)


def assert_same_when_enabled(program, tolerance=1e-4, on_our_kernels=True):
    expected = program()
    with sluice.enable():
        actual, used_our_kernels = observe(program)
    assert used_our_kernels or not on_our_kernels
    for ours, stock in zip(tf.nest.flatten(actual), tf.nest.flatten(expected), strict=True):
        np.testing.assert_allclose(
            np.asarray(ours, float), np.asarray(stock, float), rtol=tolerance, atol=tolerance
        )


class LeakyCell(keras.layers.Layer):
    state_size = 4

    def build(self, shape):
        self.kernel = self.add_weight(shape=(shape[-1] + 4, 4))

    def call(self, x, states):
        proposal = keras.ops.tanh(keras.ops.concatenate([x, states[0]], 1) @ self.kernel)
        state = 0.5 * states[0] + 0.5 * proposal
        return state, [state]


def padded_tokens():
    random = np.random.default_rng(0)
    tokens = random.integers(1, 9, (8, 6)) * (np.arange(6) < random.integers(2, 7, (8, 1)))
    return tokens.astype(np.int32), random.normal(size=(8, 1)).astype(np.float32)


def sequence_model(make_layer, masked=True, **options):
    keras.utils.set_random_seed(0)
    embedding = keras.layers.Embedding(9, 3, mask_zero=masked, embeddings_initializer="he_normal")
    model = keras.Sequential(
        [keras.Input([None], dtype="int32"), embedding, make_layer(), keras.layers.Dense(1)]
    )
    model.compile(keras.optimizers.SGD(0.3), "mse", **options)
    return model


def fit_and_predict(model):
    tokens, targets = padded_tokens()
    history = model.fit(tokens, targets, batch_size=4, epochs=2, shuffle=False, verbose=0)
    return history.history["loss"], model.get_weights(), model.predict(tokens, verbose=0)


@pytest.mark.parametrize(
    ("make_layer", "masked", "tolerance"),
    [
        (lambda: keras.layers.LSTM(4, dropout=0.3, recurrent_dropout=0.3), True, 1e-4),
        (lambda: keras.layers.Bidirectional(keras.layers.GRU(4)), True, 1e-4),
        (lambda: keras.layers.RNN(LeakyCell()), False, 1e-4),
        (lambda: keras.layers.GRU(4, dtype="mixed_bfloat16", dropout=0.3), False, 3e-2),
        (lambda: keras.layers.LSTM(4, dtype="mixed_float16"), True, 1e-2),
    ],
    ids=["lstm_dropout", "bidirectional_gru", "custom_cell", "gru_bfloat16", "lstm_float16"],
)
def test_keras_fits_and_predicts(make_layer, masked, tolerance):
    assert_same_when_enabled(lambda: fit_and_predict(sequence_model(make_layer, masked)), tolerance)


def test_keras_runs_several_steps_in_one_loop():
    make_model = lambda: sequence_model(lambda: keras.layers.SimpleRNN(4), steps_per_execution=2)
    assert_same_when_enabled(lambda: fit_and_predict(make_model()))


def test_keras_exports_stock_ops(tmp_path):
    tokens, _ = padded_tokens()
    model = sequence_model(lambda: keras.layers.Bidirectional(keras.layers.LSTM(4)))
    with sluice.enable():
        model.export(tmp_path, verbose=False)
    assert b"SluiceWhile" not in (tmp_path / "saved_model.pb").read_bytes()
    loaded = tf.saved_model.load(str(tmp_path))
    np.testing.assert_allclose(loaded.serve(tokens), model(tokens), atol=1e-5)


@pytest.mark.parametrize("parallel_calls", [None, 2])
def test_dataset_map_functions(parallel_calls):
    def collatz_length(n):
        length = 0
        while n > 1:
            n = n // 2 if n % 2 == 0 else 3 * n + 1
            length += 1
        return length

    def program():
        lengths = tf.data.Dataset.range(1, 30).map(collatz_length, parallel_calls)
        total = tf.function(lambda: sum_in_graph(lengths))()
        return list(lengths.as_numpy_iterator()), total

    def sum_in_graph(dataset):
        total = 0
        for value in dataset:
            if value > 5:
                total += value
        return total

    assert_same_when_enabled(program)


def test_matrix_exponential_and_its_gradient():
    def value_and_gradient(matrices):
        with tf.GradientTape() as tape:
            tape.watch(matrices)
            exponentials = tf.linalg.expm(matrices)
        return exponentials, tape.gradient(exponentials, matrices)

    matrices = tf.constant(np.random.default_rng(0).normal(size=(2, 3, 3)) * [[[1]], [[4]]])
    assert_same_when_enabled(lambda: tf.function(value_and_gradient)(matrices), 1e-8)


@pytest.fixture(scope="module")
def tfp():
    import tensorflow_probability

    return tensorflow_probability


def test_probability_ode_solver_and_its_gradient(tfp):
    def solve(rate):
        with tf.GradientTape() as tape:
            tape.watch(rate)
            solution = tfp.math.ode.DormandPrince().solve(
                lambda t, y, rate: -rate * y,
                0.0,
                tf.range(1.0, 3.0),
                [0.5, 1.0],
                constants={"rate": rate},
            )
        return solution.states, tape.gradient(solution.states, rate)

    assert_same_when_enabled(lambda: tf.function(solve, autograph=False)(tf.constant(0.7)))


def test_probability_lbfgs(tfp):
    def rosenbrock(x):
        return tf.reduce_sum(10 * (x[1:] - x[:-1] ** 2) ** 2 + (1 - x[:-1]) ** 2)

    def minimize(start):
        result = tfp.optimizer.lbfgs_minimize(
            lambda x: tfp.math.value_and_gradient(rosenbrock, x), start
        )
        return result.converged, result.position

    start = tf.zeros([4], tf.float64)
    assert_same_when_enabled(lambda: tf.function(minimize, autograph=False)(start), 1e-6)


def test_probability_hamiltonian_monte_carlo(tfp):
    def sample(start):
        kernel = tfp.mcmc.HamiltonianMonteCarlo(lambda x: -tf.reduce_sum(x**2 + x**4), 0.2, 3)
        return tfp.mcmc.sample_chain(
            20, start, kernel=kernel, num_burnin_steps=5, trace_fn=None, seed=(1, 2)
        )

    start = tf.ones([3], tf.float64)
    assert_same_when_enabled(lambda: tf.function(sample, autograph=False)(start), 1e-8)


def test_mirrored_strategy_fits_keras():
    def program():
        with tf.distribute.MirroredStrategy(["CPU:0", "CPU:1"]).scope():
            model = sequence_model(lambda: keras.layers.GRU(4))
        return fit_and_predict(model)

    assert_same_when_enabled(program)


def train_with_reductions_in_a_loop(strategy):
    """Four steps of data-parallel descent in one graph loop. Each step holds an inner loop."""
    with strategy.scope():
        weight = tf.Variable(0.5, aggregation=tf.VariableAggregation.ONLY_FIRST_REPLICA)

    def replica_gradient():
        replica = tf.distribute.get_replica_context().replica_id_in_sync_group
        xs = tf.range(3.0) + tf.cast(replica, tf.float32)
        with tf.GradientTape() as tape:
            loss = tf.scan(lambda h, x: tf.tanh(weight * h + x / 4), xs, 0.5)[-1] ** 2
        return tape.gradient(loss, weight)

    @tf.function
    def train():
        for _ in tf.range(4):
            weight.assign_sub(0.5 * strategy.reduce("SUM", strategy.run(replica_gradient), None))

    train()
    return float(weight.numpy())


def mirrored_training():
    return train_with_reductions_in_a_loop(tf.distribute.MirroredStrategy(["CPU:0", "CPU:1"]))


def test_mirrored_strategy_reduces_inside_a_loop():
    assert_same_when_enabled(mirrored_training, on_our_kernels=False)


def test_two_workers_run_collectives_inside_a_loop():
    with socket.create_server(("127.0.0.1", 0)) as a, socket.create_server(("127.0.0.1", 0)) as b:
        cluster = {"worker": [f"127.0.0.1:{s.getsockname()[1]}" for s in (a, b)]}
    with contextlib.ExitStack() as stack:
        workers = []
        for index in range(2):
            config = {"cluster": cluster, "task": {"type": "worker", "index": index}}
            environment = os.environ | {
                "TF_CONFIG": json.dumps(config),
                "PYTHONPATH": os.pathsep.join(sys.path),
                "no_proxy": "127.0.0.1",
            }
            worker = subprocess.Popen(
                [sys.executable, __file__], env=environment, stdout=subprocess.PIPE, text=True
            )
            workers.append(stack.enter_context(worker))
            stack.callback(worker.kill)
        expected = mirrored_training()
        weights = [float(worker.communicate(timeout=180)[0]) for worker in workers]
    assert expected != 0.5
    np.testing.assert_allclose(weights, [expected] * 2, rtol=1e-5)


def halve_and_take_roots(x):
    for _ in tf.range(3):
        x = tf.sqrt(x / 2 - 1, name="inner_root")
    return x


def test_profiler_sees_ops_inside_bodies(tmp_path):
    with sluice.enable():
        function = tf.function(halve_and_take_roots)
        function(tf.fill([8], 1e9))
        with tf.profiler.experimental.Profile(str(tmp_path)):
            function(tf.fill([8], 1e9))
    (trace,) = pathlib.Path(tmp_path).rglob("*.xplane.pb")
    assert b"inner_root" in trace.read_bytes()


def test_check_numerics_sees_ops_inside_bodies():
    def gradient(x):
        with tf.GradientTape() as tape:
            tape.watch(x)
            y = halve_and_take_roots(x)
        return tape.gradient(y, x)

    expected = tf.function(gradient)(tf.constant(1e9))
    tf.debugging.enable_check_numerics()
    try:
        with sluice.enable():
            checked = tf.function(gradient)
            np.testing.assert_allclose(checked(tf.constant(1e9)), expected, rtol=1e-5)
            with pytest.raises(tf.errors.InvalidArgumentError, match='graph op "Sqrt"'):
                checked(tf.constant(4.0))
    finally:
        tf.debugging.disable_check_numerics()


if __name__ == "__main__":
    sluice.enable()
    print(train_with_reductions_in_a_loop(tf.distribute.MultiWorkerMirroredStrategy()))
