"""Exported models work in a process that never imports Sluice, and stored ones keep loading."""

import json
import os
import pathlib
import subprocess
import sys
from xml.etree import ElementTree

import numpy as np
import pytest
import tensorflow as tf
import tf_sluice as sluice
from tensorflow.core.protobuf import saved_model_pb2
from tensorflow.python.framework.convert_to_constants import convert_variables_to_constants_v2
from tf_sluice import dialect
from tf_sluice.cli import main as cli

HERE = pathlib.Path(__file__).parent
STORED_MODEL = HERE.parent / "data" / "every_op"
XS = np.random.default_rng(0).normal(size=(5, 3)).astype(np.float32)


class Recurrent(tf.Module):
    def __init__(self, cf, **options):
        self.cf, self.options = cf, options
        self.kernel = tf.Variable(np.random.default_rng(1).normal(size=(3, 3)), dtype=tf.float32)

    def step(self, h, x):
        h = tf.tanh(tf.linalg.matvec(self.kernel, h) + x)
        return self.cf.cond(x[0] > 0, lambda: tf.sin(h) * h, lambda: h / 2)

    @tf.function(input_signature=[tf.TensorSpec([5, 3], name="xs")])
    def __call__(self, xs):
        hs = self.cf.scan(self.step, xs, tf.ones([3]), **self.options)
        shrink = lambda y: (0.7 * y,)
        return self.cf.while_loop(lambda y: tf.reduce_sum(y * y) > 0.1, shrink, (hs,))[0]


def value_and_gradient(function, variables):
    with tf.GradientTape() as tape:
        value = function(tf.constant(XS))
    return value, tape.gradient(value, variables)[0]


def stock_value_and_gradient():
    model = Recurrent(tf)
    return value_and_gradient(model, model.variables)


def sluice_ops(graph_def):
    return {node.op for node in dialect.all_nodes(graph_def) if node.op.startswith("Sluice")}


def command(*arguments):
    return cli.main(cli.parse(["sluice", *map(str, arguments)]))


def test_models_work_without_sluice(tmp_path):
    sluice.export(Recurrent(sluice), tmp_path / "from_object")
    sluice.export(Recurrent(sluice, jit_compile=True), tmp_path / "from_compiled")
    sluice.export(Recurrent(sluice, checkpoints=2), tmp_path / "from_checkpointed")
    tf.saved_model.save(Recurrent(sluice), str(tmp_path / "with_plugin"))
    assert command("export", tmp_path / "with_plugin", "-o", tmp_path / "from_cli") == 0
    with sluice.enable():
        tf.saved_model.save(Recurrent(tf), str(tmp_path / "enabled"))

    names = ["from_object", "from_compiled", "from_checkpointed", "from_cli", "enabled"]
    process = subprocess.run(
        [sys.executable, HERE / "use_without_sluice.py", *(tmp_path / name for name in names)],
        input=json.dumps(XS.tolist()),
        env=os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)},
        stdout=subprocess.PIPE,
        text=True,
        check=True,
    )
    value, gradient = stock_value_and_gradient()
    for name, results in zip(names, json.loads(process.stdout.splitlines()[-1]), strict=True):
        for way in ("loaded", "frozen", "lite"):
            np.testing.assert_allclose(results[way], value, atol=1e-5, err_msg=f"{name} {way}")
        np.testing.assert_allclose(results["gradient"], gradient, atol=1e-5, err_msg=name)


def test_concrete_function_keeps_its_signature_variables_and_gradient():
    model = Recurrent(sluice)

    @tf.function
    def predict(batch, *, scale):
        return {"y": model(batch["xs"]) * scale, "nothing": None}

    original = predict.get_concrete_function({"xs": tf.TensorSpec([5, 3])}, scale=1.0)
    stock = sluice.to_stock(original)
    assert sluice_ops(original.graph.as_graph_def())
    assert not sluice_ops(stock.graph.as_graph_def())
    assert stock.structured_input_signature == original.structured_input_signature

    call = lambda xs: stock({"xs": xs}, scale=1.0)["y"]
    for ours, theirs in zip(value_and_gradient(call, stock.variables), stock_value_and_gradient()):
        np.testing.assert_allclose(ours, theirs, atol=1e-5)
    model.kernel.assign(tf.eye(3))
    np.testing.assert_allclose(call(tf.constant(XS)), model(XS), atol=1e-5)
    frozen = convert_variables_to_constants_v2(stock)
    np.testing.assert_allclose(frozen(tf.constant(XS))[0], model(XS), atol=1e-5)


def test_concrete_function_keeps_custom_gradients():
    @tf.custom_gradient
    def square_with_unit_slope(x):
        return x * x, lambda upstream: upstream

    @tf.function(input_signature=[tf.TensorSpec([])])
    def function(x):
        body = lambda i, y: (i + 1, square_with_unit_slope(y))
        return sluice.while_loop(lambda i, _: i < 2, body, (0, square_with_unit_slope(x)))[1]

    stock, x = sluice.to_stock(function), tf.constant(1.5)
    with tf.GradientTape() as tape:
        tape.watch(x)
        y = stock(x)
    np.testing.assert_allclose(tape.gradient(y, x), 1.0, rtol=1e-6)


@pytest.mark.filterwarnings("ignore:.*tf.lite.Interpreter is deprecated")
def test_a_loop_of_unknown_length_converts_to_tflite():
    """Such a loop is rewritten into two nested ones that share a TensorList."""
    model = Recurrent(tf)
    step = lambda h, x: tf.tanh(x @ model.kernel + h)
    with sluice.enable():
        function = tf.function(lambda xs: tf.scan(step, xs))
        concrete = function.get_concrete_function(tf.TensorSpec([None, 1, 3]))
    converted = tf.lite.TFLiteConverter.from_concrete_functions([concrete], model).convert()
    run = tf.lite.Interpreter(model_content=converted).get_signature_runner()
    xs = np.tile(XS[:, None], [9, 1, 1])
    np.testing.assert_allclose(run(xs=xs)["output_0"], tf.scan(step, xs), atol=1e-4)


@pytest.mark.filterwarnings("ignore:.*tf.lite.Interpreter is deprecated")
def test_a_counter_with_a_stride_converts_to_tflite():
    model = Recurrent(tf)

    def strided(xs):
        body = lambda i, h: (i + 3, tf.tanh(xs[i] @ model.kernel + h))
        return tf.while_loop(lambda i, _: i < tf.shape(xs)[0], body, (1, xs[0]))[1]

    with sluice.enable():
        concrete = tf.function(strided).get_concrete_function(tf.TensorSpec([None, 1, 3]))
    converted = tf.lite.TFLiteConverter.from_concrete_functions([concrete], model).convert()
    run = tf.lite.Interpreter(model_content=converted).get_signature_runner()
    for length in (1, 7, 8):
        xs = np.tile(XS[:, None], [9, 1, 1])[:length]
        np.testing.assert_allclose(run(xs=xs)["output_0"], strided(tf.constant(xs)), atol=1e-4)


def test_graph_def_is_copied_and_runs_in_a_session():
    with tf.Graph().as_default() as graph:
        x = tf.compat.v1.placeholder(tf.float32, [3], name="x")
        tf.identity(sluice.scan(tf.multiply, x), name="y")
    original = graph.as_graph_def()
    stock = sluice.to_stock(original)
    assert original == graph.as_graph_def()
    assert sluice_ops(original) and not sluice_ops(stock)
    with tf.compat.v1.Session(graph=tf.Graph()) as session:
        tf.import_graph_def(stock, name="")
        assert session.run("y:0", {"x:0": [2, 3, 4]}).tolist() == [2, 6, 24]


def test_a_failed_export_leaves_nothing_and_nothing_is_overwritten(tmp_path):
    broken = tf.Module()
    broken.call = tf.function(lambda x: x.no_such_attribute, input_signature=[tf.TensorSpec([])])
    with pytest.raises(AttributeError):
        sluice.export(broken, tmp_path / "model")
    assert not list(tmp_path.iterdir())

    (tmp_path / "notes.txt").write_text("mine")
    with pytest.raises(FileExistsError):
        sluice.export(Recurrent(sluice), tmp_path)
    assert [path.name for path in tmp_path.iterdir()] == ["notes.txt"]


def test_command_exports_a_graph_file_and_spares_its_input(tmp_path, capsys):
    source, copy = tmp_path / "graph.pb", tmp_path / "stock.pb"
    function = tf.function(lambda: sluice.scan(tf.add, tf.ones(3))).get_concrete_function()
    content = function.graph.as_graph_def().SerializeToString()
    source.write_bytes(content)
    assert command("export", source, "-o", copy) == 0
    exported = tf.compat.v1.GraphDef.FromString(copy.read_bytes())
    assert "StatelessWhile" in {node.op for node in exported.node} and not sluice_ops(exported)

    assert command("export", source, "-o", source) == 2
    assert command("inspect", source, "--svg", source) == 2
    assert command("export", tmp_path / "missing", "-o", copy) == 2
    assert capsys.readouterr().err.count("sluice: ") == 3
    assert source.read_bytes() == content


def test_command_draws_every_construct(tmp_path):
    assert command("inspect", STORED_MODEL, "--svg", tmp_path / "model.svg") == 0
    texts = ElementTree.parse(tmp_path / "model.svg").getroot().itertext()
    kinds = [text.split()[0] for text in texts if text.startswith(("loop ", "cond "))]
    assert (kinds.count("loop"), kinds.count("cond")) == (3, 5)


def test_keras_model_with_a_sluice_layer_is_exported(tmp_path):
    layer = tf.keras.layers.Lambda(lambda x: sluice.scan(tf.add, x), output_shape=(3,))
    sluice.export(tf.keras.Sequential([tf.keras.Input([3]), layer]), tmp_path)
    assert b"SluiceStateless" not in (tmp_path / "saved_model.pb").read_bytes()
    loaded = tf.saved_model.load(str(tmp_path))
    np.testing.assert_allclose(loaded.serve(XS), np.cumsum(XS, 0), atol=1e-6)


def test_other_values_are_refused():
    with pytest.raises(TypeError, match=r"sluice\.export"):
        sluice.to_stock(tf.Module())


class EveryOp(tf.Module):
    """The source of the stored model. Run this file to store it again."""

    def __init__(self, cf):
        self.cf = cf
        self.weight = tf.Variable(0.5)

    @tf.function(input_signature=[tf.TensorSpec([3])])
    def __call__(self, xs):
        cf, w = self.cf, self.weight
        compiled = {} if cf is tf else {"jit_compile": True}
        step = lambda h, x: cf.cond(x > 0, lambda: tf.tanh(w * h + x), lambda: h)
        y = cf.scan(step, xs, 1.0)[-1]
        y = cf.switch_case(tf.argmax(xs, 0, tf.int32), [lambda: y * w, lambda: y + w])
        y = cf.cond(y > 0, lambda: y * w, lambda: y, **compiled)
        y = cf.while_loop(lambda i, _: i < 2, lambda i, y: (i + 1, y + w), (0, y), **compiled)[1]
        y = cf.while_loop(lambda y: y > 1, lambda y: (y / 2,), (y,))[0]
        y = cf.cond(y > 0, lambda: tf.gather([y, -y], tf.size(xs) - 3), lambda: y)
        return cf.switch_case(tf.argmin(xs, 0, tf.int32), [lambda: -y, lambda: y * y])


def test_stored_model_reloads_and_trains():
    loaded, reference = tf.saved_model.load(str(STORED_MODEL)), EveryOp(tf)
    xs = tf.constant([0.3, -1.0, 0.2])
    stored = sluice_ops(loaded.__call__.concrete_functions[0].graph.as_graph_def())
    assert len(stored) == 8
    for model in (loaded, reference):
        for _ in range(3):
            with tf.GradientTape() as tape:
                loss = model(xs)
            model.weight.assign_sub(0.05 * tape.gradient(loss, model.weight))
    assert reference.weight.numpy() != 0.5
    np.testing.assert_allclose(loaded.weight, reference.weight, rtol=1e-5)


if __name__ == "__main__":
    tf.saved_model.save(EveryOp(sluice), str(STORED_MODEL), signatures={})
    stored_file = STORED_MODEL / "saved_model.pb"
    proto = saved_model_pb2.SavedModel.FromString(stored_file.read_bytes())
    for node in dialect.all_nodes(proto.meta_graphs[0].graph_def):
        if "_sluice_source" in node.attr:
            node.attr["_sluice_source"].s = b"model.py:1"
    stored_file.write_bytes(proto.SerializeToString(deterministic=True))
    (STORED_MODEL / "fingerprint.pb").unlink()
