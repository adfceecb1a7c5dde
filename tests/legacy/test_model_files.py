"""`load_legacy` and the `sluice` command, on each kind of model file."""

import codecs
import os
import pathlib
import resource
import subprocess
import sys

import numpy as np
import pytest
import tensorflow as tf
import tf_sluice as sluice
from legacy.v1_graphs import Cell, build, ops_in, repeat, v1, v1_graph
from tf_sluice import atomic
from tf_sluice.cli import main as cli
from tf_sluice.legacy import model_files

RANDOM = np.random.default_rng(0)
WEIGHTS = RANDOM.normal(0, 0.5, [7, 4]).astype(np.float32)
X = RANDOM.normal(size=[2, 5, 3]).astype(np.float32)
LENGTHS = np.array([5, 3], np.int32)


def rnn(weights):
    x = v1.placeholder(tf.float32, [None, None, 3], "x")
    lengths = v1.placeholder(tf.int32, [None], "lengths")
    steps, state = v1.nn.dynamic_rnn(Cell(weights), x, lengths, dtype=tf.float32)
    tf.identity(state, "state")
    return x, lengths, tf.identity(steps, "y")


def reference_rnn(x, weights):
    state, steps = tf.zeros([len(x), 4]), []
    for t in range(x.shape[1]):
        new, running = tf.tanh(tf.concat([x[:, t], state], 1) @ weights), t < LENGTHS[:, None]
        state = tf.where(running, new, state)
        steps.append(tf.where(running, new, 0.0))
    return tf.stack(steps, 1)


@pytest.fixture(scope="module")
def models(tmp_path_factory):
    """One RNN as a frozen graph, and with its training op as a checkpoint and a SavedModel."""
    folder = tmp_path_factory.mktemp("models")
    with v1_graph() as graph:
        rnn(tf.constant(WEIGHTS))
    (folder / "frozen.pb").write_bytes(graph.as_graph_def().SerializeToString())
    (folder / "frozen.pbtxt").write_text(str(graph.as_graph_def()))
    (folder / "words.txt").write_text("zero\none\ntwo\n")
    for name, use_resource in [("reference", False), ("resource", True)]:
        with v1_graph(), v1.Session() as session:
            weights = v1.get_variable("weights", WEIGHTS.shape, use_resource=use_resource)
            x, lengths, y = rnn(weights)
            v1.train.AdamOptimizer().minimize(tf.reduce_sum(y), name="train")
            words = v1.placeholder(tf.string, [None], "words")
            rows = tf.lookup.TextFileInitializer(
                str(folder / "words.txt"), tf.string, -2, tf.int64, -1
            )
            ids = tf.identity(v1.lookup.StaticHashTable(rows, -1).lookup(words), "ids")
            session.run(v1.global_variables_initializer())
            session.run(weights.assign(WEIGHTS))
            v1.train.Saver().save(session, str(folder / name))
            inputs = {"x": x, "lengths": lengths, "words": words}
            v1.saved_model.simple_save(
                session,
                str(folder / f"{name}_model"),
                inputs,
                {"y": y, "ids": ids},
                v1.tables_initializer(),
            )
    return folder


KINDS = ["frozen.pb", "frozen.pbtxt", "reference.meta", "reference_model", "resource_model"]


@pytest.fixture
def sluice_command(capsys):
    def run(*arguments):
        status = cli.main(cli.parse(["sluice", *map(str, arguments)]))
        return status, *capsys.readouterr()

    return run


@pytest.mark.parametrize("kind", ["frozen.pb", "reference.meta", "resource_model"])
def test_a_loaded_rnn_runs_and_differentiates(models, kind):
    model = sluice.load_legacy(models / kind, ["x:0", "lengths"], "y")
    x, weights = tf.constant(X), tf.Variable(WEIGHTS)
    with tf.GradientTape(persistent=True) as tape:
        tape.watch(x)
        got, want = model(x, LENGTHS), reference_rnn(x, weights)
    np.testing.assert_allclose(got, want, atol=1e-5)
    assert len(model.trainable_variables) == (kind != "frozen.pb")
    gradients = tape.gradient(got, [x, *model.trainable_variables])
    for a, b in zip(gradients, tape.gradient(want, [x, weights])):
        np.testing.assert_allclose(a, b, atol=1e-4)
    ops = ops_in(model.get_concrete_function().graph.as_graph_def())
    assert any(op.startswith("Sluice") for op in ops)
    assert not any(op.startswith("TensorArray") for op in ops)


def test_a_loaded_rnn_compiles_with_its_gradient(models):
    model = sluice.load_legacy(models / "frozen.pb", {"x": "x", "n": "lengths"}, {"steps": "y"})

    def value_and_gradient(function, x):
        with tf.GradientTape() as tape:
            tape.watch(x)
            y = function(x)
        return y, tape.gradient(y, x)

    loaded = lambda x: model(x, n=LENGTHS)["steps"]
    got = tf.function(lambda x: value_and_gradient(loaded, x), jit_compile=True)(tf.constant(X))
    want = value_and_gradient(lambda x: reference_rnn(x, WEIGHTS), tf.constant(X))
    for a, b in zip(got, want):
        np.testing.assert_allclose(a, b, atol=1e-4)


def test_a_frozen_rnn_goes_on_to_tflite(models):
    model = sluice.load_legacy(models / "frozen.pb", ["x", "lengths"], "y")
    function = sluice.to_stock(model.get_concrete_function(X, LENGTHS))
    flatbuffer = tf.lite.TFLiteConverter.from_concrete_functions([function]).convert()
    interpreter = tf.lite.Interpreter(model_content=flatbuffer)
    interpreter.allocate_tensors()
    for details, value in zip(interpreter.get_input_details(), [X, LENGTHS]):
        interpreter.set_tensor(details["index"], value)
    interpreter.invoke()
    got = interpreter.get_tensor(interpreter.get_output_details()[0]["index"])
    np.testing.assert_allclose(got, reference_rnn(X, WEIGHTS), atol=1e-5)


def test_tables_assets_and_inner_inputs(models):
    lookup = sluice.load_legacy(models / "reference_model", "words", "ids")
    assert lookup(["two", "nine"]).numpy().tolist() == [2, -1]
    tail = sluice.load_legacy(models / "frozen.pb", "rnn/transpose_1", "y")
    np.testing.assert_array_equal(tail(np.ones([1, 2, 4])), np.ones([1, 2, 4]))
    with pytest.raises(ValueError, match="also need 'lengths'"):
        sluice.load_legacy(models / "frozen.pb", "x", "y")
    with pytest.raises(ValueError, match="Input 'x' must be float32 of shape"):
        sluice.load_legacy(models / "frozen.pb", ["x", "lengths"], "y")(X[..., :2], LENGTHS)


def test_updated_variables_and_every_tensor_array_op(tmp_path):
    def program(x, p, q, n):
        total = v1.get_variable("total", initializer=10.0, use_resource=False)
        added = v1.cond(p, lambda: v1.assign_add(total, x) + 0, lambda: x)
        array = tf.TensorArray(tf.float32, 2, dynamic_size=True, clear_after_read=False)
        array = array.scatter([1, 0], [[x], [2 * x]])
        array = repeat(n, lambda i, a: a.write(i + 2, a.read(i) + 1), array)
        return added, array.concat(), array.gather([1]), array.stack(), array.size()

    graph_def, fetches = build(program)
    (tmp_path / "model.pb").write_bytes(graph_def.SerializeToString())
    with pytest.warns(UserWarning, match="start from their initializers"):
        model = sluice.load_legacy(tmp_path / "model.pb", ["x", "p", "n"], fetches)
    assert [model(1.0, flag, 1)[0] for flag in (True, False, True)] == [11, 1, 12]
    got = [value.numpy().tolist() for value in model(1.0, False, 2)[1:]]
    assert got == [[2, 1, 3, 2], [[1]], [[2], [1], [3], [2]], 4]
    assert "TensorArrayV3" not in ops_in(model.get_concrete_function().graph.as_graph_def())


def test_a_checkpoint_of_another_name_is_not_passed_over(tmp_path):
    with v1_graph(), v1.Session() as session:
        weight = v1.get_variable("weight", initializer=1.0)
        tf.multiply(v1.placeholder(tf.float32, [], "x"), weight, "y")
        session.run(weight.assign(5.0))
        saver = v1.train.Saver()
        saver.export_meta_graph(str(tmp_path / "model.meta"))
        prefix = saver.save(session, str(tmp_path / "model"), 1000, write_meta_graph=False)
    with pytest.raises(ValueError, match="model-1000"):
        sluice.load_legacy(tmp_path / "model.meta", "x", "y")
    assert sluice.load_legacy(tmp_path / "model.meta", "x", "y", checkpoint=prefix)(2.0) == 10


def test_a_branch_that_fits_other_shapes_only(tmp_path):
    with v1_graph() as graph:
        x = v1.placeholder(tf.float32, [None], "x")
        tf.identity(v1.cond(tf.equal(tf.size(x), 1), lambda: tf.squeeze(x, 0), lambda: x[-1]), "y")
    model = sluice.load_legacy(tf.io.write_graph(graph, str(tmp_path), "model.pb"), "x", "y")
    assert [model(x) for x in ([1.0, 2.0], [3.0])] == [2, 3]


@pytest.mark.parametrize("jit_compile", [False, True])
def test_nested_constructs_differentiate(tmp_path, jit_compile):
    def program(x, p, q, n):
        step = lambda i, a: v1.cond(q, lambda: repeat(2, lambda j, b: b * x, a), lambda: a)
        return v1.cond(p, lambda: repeat(2, step, x), lambda: x)

    model = sluice.load_legacy(save(tmp_path / "model.pb", program), ["x", "p", "q"], "out0")
    slope = tf.function(
        lambda x, *flags: tf.gradients(model(x, *flags), x), jit_compile=jit_compile
    )
    assert slope(*map(tf.constant, [2.0, True, True])) == [5 * 2**4]


def test_a_model_with_its_own_gradient_loads(tmp_path):
    def program(x, p, q, n):
        return tf.gradients(tf.scan(lambda a, b: a * b, tf.fill([n], x))[-1], x)

    graph_def, fetches = build(program)
    (tmp_path / "model.pb").write_bytes(graph_def.SerializeToString())
    assert sluice.load_legacy(tmp_path / "model.pb", ["x", "n"], fetches[0])(2.0, 3) == 12


@pytest.mark.parametrize("kind", KINDS)
def test_functionalize_writes_the_same_kind_and_verify_accepts_it(
    models, tmp_path, sluice_command, kind
):
    assert sluice_command("functionalize", models / kind, "-o", tmp_path / kind)[0] == 0
    before, after = model_files.read(models / kind), model_files.read(tmp_path / kind)
    assert (type(after.proto), after.is_text) == (type(before.proto), before.is_text)
    assert "Switch" not in ops_in(after.graph_def)
    assert set(before.meta_graph.collection_def) - set(after.meta_graph.collection_def) <= {
        "while_context",
        "cond_context",
    }
    assert after.meta_graph.signature_def == before.meta_graph.signature_def
    status, out, _ = sluice_command(
        "verify", models / kind, tmp_path / kind, "--outputs", "y,state:0", "--input", "x=3,4,3"
    )
    assert (status, out) == (
        0,
        "y: largest difference 0 (ok)\nstate:0: largest difference 0 (ok)\n",
    )


def test_a_converted_saved_model_serves_and_trains_in_plain_tensorflow(
    models, tmp_path, sluice_command
):
    sluice_command("functionalize", models / "reference_model", "-o", tmp_path / "whole")
    sluice_command(
        "functionalize", models / "reference_model", "-o", tmp_path / "part", "--outputs", "y"
    )
    feed = {"x:0": X, "lengths:0": LENGTHS}
    trained = []
    for folder in (models / "reference_model", tmp_path / "whole"):
        with v1_graph(), v1.Session() as session:
            v1.saved_model.load(session, ["serve"], str(folder))
            assert session.run("ids:0", {"words:0": ["one"]}) == [1]
            session.run("train", feed)
            trained.append(session.run("weights:0"))
    np.testing.assert_allclose(*trained, atol=1e-6)
    serve = tf.saved_model.load(str(tmp_path / "part"))
    served = serve.signatures["serving_default"](x=X, lengths=LENGTHS, words=tf.constant(["a"]))
    assert list(served) == ["y"]
    np.testing.assert_allclose(served["y"], reference_rnn(X, WEIGHTS), atol=1e-5)


def save(path, program):
    path.write_bytes(build(program)[0].SerializeToString())
    return path


def test_verify_finds_a_difference_in_either_branch(tmp_path, sluice_command):
    a = save(tmp_path / "a.pb", lambda x, p, q, n: v1.cond(p & ~q, lambda: x + 1, lambda: x))
    b = save(tmp_path / "b.pb", lambda x, p, q, n: v1.cond(p & ~q, lambda: x + 3, lambda: x))
    assert sluice_command("verify", a, b) == (1, "out0:0: largest difference 2 (MISMATCH)\n", "")
    np.savez(tmp_path / "feed.npz", p=False)
    assert sluice_command("verify", a, b, "--feed", tmp_path / "feed.npz")[0] == 0


def test_verify_runs_only_what_the_outputs_need(tmp_path, sluice_command):
    def program(x, p, q, n):
        with tf.control_dependencies([tf.io.write_file(str(tmp_path / "written"), "")]):
            tf.identity(x, "after_writing")
        return v1.cond(p, lambda: x + tf.random.uniform([]), lambda: x)

    a = save(tmp_path / "a.pb", program)
    sluice_command("functionalize", a, "-o", tmp_path / "b.pb")
    assert sluice_command("verify", a, tmp_path / "b.pb")[0] == 0
    assert not (tmp_path / "written").exists()


def test_inspect(tmp_path, sluice_command):
    step = lambda p: lambda i, a: v1.cond(p, lambda: a * 2, lambda: a)
    model = save(tmp_path / "a.pb", lambda x, p, q, n: repeat(n, step(p), x))
    status, out, _ = sluice_command("inspect", model)
    words = " ".join(out.replace("│", "").split())
    assert status == 0
    for part in [
        "inputs x float32[]",
        "outputs out0:0 └─ loop while",
        "variables while/Const int32[] x float32[]",
        "└─ cond while/cond",
    ]:
        assert part in words


@pytest.mark.parametrize("mark", [codecs.BOM_UTF8, codecs.BOM_UTF16_LE, b""])
def test_text_graphs_from_windows(models, tmp_path, mark):
    text = (models / "frozen.pbtxt").read_text().replace("\n", "\r\n")
    encoding = "utf-16-le" if mark == codecs.BOM_UTF16_LE else "utf-8"
    (tmp_path / "graph.pb").write_bytes(mark + text.encode(encoding))
    assert (
        model_files.read(tmp_path / "graph.pb").proto
        == model_files.read(models / "frozen.pb").proto
    )


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (lambda good: good[:1000], "is truncated"),
        (lambda good: b"", "is empty"),
        (lambda good: b"\x89PNG\r\n\x1a\n" + good, "not a TensorFlow graph"),
        (lambda good: b"version https://git-lfs.github.com/spec/v1\noid sha256:0\n", "Git LFS"),
        (lambda good: b'node { name: "a" op: "Id', "truncated text graph"),
        (lambda good: b"node {" + b" attr { value { func {" * 5000, "text graph"),
        (lambda good: good.replace(b"\x12\x04Tanh", b"\x12\x04Tank"), "unknown op 'Tank'"),
    ],
)
def test_a_bad_file_gets_one_line(models, tmp_path, sluice_command, content, message):
    bad = tmp_path / "bad.pb"
    bad.write_bytes(content((models / "frozen.pb").read_bytes()))
    for command in (
        ["functionalize", bad, "-o", tmp_path / "out"],
        ["inspect", bad],
        ["verify", bad, bad],
    ):
        status, _, error = sluice_command(*command)
        assert (status, error.count("\n")) == (2, 1)
        assert message in error
    assert os.listdir(tmp_path) == ["bad.pb"]


def test_bad_requests_change_nothing(models, tmp_path, sluice_command):
    (tmp_path / "link").symlink_to(models / "frozen.pb")
    (tmp_path / "notes").mkdir()
    (tmp_path / "notes" / "keep.index").touch()
    with open(tmp_path / "huge", "wb") as huge:
        huge.truncate(2**31)
    for source, out, more, message in [
        (models / "frozen.pb", tmp_path / "link", [], "overwrite the input"),
        (models / "reference.meta", models / "reference.index", [], "overwrite the input"),
        (models / "reference.meta", tmp_path / "notes/keep.meta", [], "another checkpoint"),
        (models / "resource_model", models / "resource_model/variables", [], "overwrite the input"),
        (models / "resource_model", tmp_path / "notes", [], "other than a SavedModel"),
        (models / "frozen.pb", tmp_path / "out", ["--outputs", "z"], "no node named 'z'"),
        (tmp_path / "absent", tmp_path / "out", [], "No such file"),
        (tmp_path / "huge", tmp_path / "out", [], "larger than 2 GiB"),
    ]:
        status, _, error = sluice_command("functionalize", source, "-o", out, *more)
        assert status == 2
        assert message in error
    assert sorted(os.listdir(tmp_path)) == ["huge", "link", "notes"]


@pytest.mark.parametrize("kind", ["frozen.pb", "reference.meta", "resource_model"])
def test_a_full_disk_leaves_nothing(models, tmp_path, sluice_command, kind):
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (4096, limits[1]))
    try:
        status, _, error = sluice_command("functionalize", models / kind, "-o", tmp_path / kind)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert status == 2
    assert "cannot write" in error
    assert not os.listdir(tmp_path)


@pytest.mark.parametrize(("kill", "status"), [("SIGTERM", 143), ("SIGKILL", -9)])
def test_a_killed_conversion_leaves_the_old_output(models, tmp_path, kill, status):
    (tmp_path / "out.pb").write_text("old")
    script = f"""
import os, runpy, signal
os.fsync = lambda descriptor: os.kill(os.getpid(), signal.{kill})
runpy.run_module("tf_sluice", run_name="__main__")
"""
    arguments = ["functionalize", models / "frozen.pb", "-o", tmp_path / "out.pb"]
    environment = {**os.environ, "PYTHONPATH": os.pathsep.join(sys.path)}
    # Reading the output to its end also waits for the process that cleans up.
    command = [sys.executable, "-c", script, *arguments]
    assert subprocess.run(command, env=environment, capture_output=True).returncode == status
    assert os.listdir(tmp_path) == ["out.pb"]
    assert (tmp_path / "out.pb").read_text() == "old"


def test_an_old_model_is_put_back_if_the_new_one_cannot_take_its_place(tmp_path, monkeypatch):
    (tmp_path / "model/old").mkdir(parents=True)
    monkeypatch.setattr(pathlib.Path, "replace", lambda *_: os.rmdir(tmp_path / "absent"))
    with pytest.raises(FileNotFoundError), atomic.replacing(tmp_path / "model") as draft:
        draft.mkdir()
    assert list(tmp_path.rglob("*")) == [tmp_path / "model", tmp_path / "model/old"]
