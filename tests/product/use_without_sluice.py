"""Loads, runs, differentiates, freezes and converts each SavedModel named, with no plugin.

Reads the input as JSON from stdin and prints the results as JSON.
"""

import json
import sys

import tensorflow as tf
from tensorflow.python.framework.convert_to_constants import convert_variables_to_constants_v2


def use(path, xs):
    model = tf.saved_model.load(path)
    with tf.GradientTape() as tape:
        value = model(xs)
    frozen = convert_variables_to_constants_v2(model.signatures["serving_default"])
    lite = tf.lite.Interpreter(
        model_content=tf.lite.TFLiteConverter.from_saved_model(path).convert()
    )
    return {
        "loaded": value.numpy().tolist(),
        "gradient": tape.gradient(value, model.kernel).numpy().tolist(),
        "frozen": frozen(xs)[0].numpy().tolist(),
        "lite": lite.get_signature_runner()(xs=xs)["output_0"].tolist(),
    }


if __name__ == "__main__":
    inputs = tf.constant(json.load(sys.stdin))
    results = [use(path, inputs) for path in sys.argv[1:]]
    assert "tf_sluice" not in sys.modules
    print("\n" + json.dumps(results))
