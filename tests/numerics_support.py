"""Runs tensor math in a loop on the step list, and compares it with TensorFlow's kernels."""

import os
import subprocess
import sys

import numpy as np
import tensorflow as tf
from runtime_support import adopted, kernel_runs, recording


def in_loop(body, result_types):
    """`body(*varying, *fixed)` as the last of three trips, the others having had other inputs."""

    def run(varying, fixed, trips):
        def step(i, current, _):
            results = tf.nest.flatten(body(*current, *fixed))
            return i + 1, [tf.reverse(x, tf.range(tf.rank(x))) for x in current], results

        start = (0, varying, [tf.zeros([0], dtype) for dtype in result_types])
        shapes = (
            tf.TensorShape([]),
            [x.shape for x in varying],
            [tf.TensorShape(None)] * len(result_types),
        )
        loop = tf.while_loop(lambda i, *_: i < trips, step, start, shape_invariants=shapes)
        return loop[2]

    return adopted(run)


def check(body, varying, fixed=(), slack=0.0):
    """Compares with eager execution. `slack` is an absolute tolerance, in units of rounding."""
    varying, fixed = [tf.constant(x) for x in varying], [tf.constant(x) for x in fixed]
    expected = body(*varying, *fixed)
    labelled = expected if isinstance(expected, dict) else dict(enumerate(expected))
    loop = in_loop(body, [x.dtype for x in tf.nest.flatten(expected)])
    with recording() as records:
        actual = loop(varying, fixed, tf.constant(3))
    assert records and not kernel_runs(records)
    for label, value, again in zip(sorted(labelled), actual, loop(varying, fixed, tf.constant(3))):
        wanted = labelled[label].numpy()
        np.testing.assert_array_equal(value, again, err_msg=str(label))
        assert value.shape == wanted.shape, label
        if wanted.dtype.kind == "f":
            limits = np.finfo(wanted.dtype)
            atol = slack * limits.eps + 4 * limits.tiny
            # Without FMA, Eigen's range reduction loses a few more digits near a zero.
            rtol = (64 if label in ("Sin", "Cos", "Tan") else 16) * limits.eps
            np.testing.assert_allclose(value, wanted, rtol, atol, err_msg=str(label))
        else:
            np.testing.assert_array_equal(value, wanted, err_msg=str(label))


def numbers(*shape, dtype=np.float32):
    """Small whole numbers, whose sums and products are exact in any order."""
    return np.random.default_rng(shape).integers(-4, 5, shape).astype(dtype)


def rerun_with(instructions, file, chosen):
    """Runs some of a file's tests as on an older processor."""
    command = [sys.executable, "-m", "pytest", "-q", "-p", "no:cacheprovider", file, "-k", chosen]
    settings = {"SLUICE_MAX_ISA": instructions, "PYTHONPATH": os.pathsep.join(sys.path)}
    # TensorFlow turns oneDNN off there, and large buffers then come from elsewhere.
    settings["TF_ENABLE_ONEDNN_OPTS"] = "0"
    result = subprocess.run(command, env=os.environ | settings, capture_output=True, text=True)
    assert result.returncode == 0, result.stdout
