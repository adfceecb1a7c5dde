"""The ways of running a case. Each turns a program into a call that waits for its result."""

import contextlib
import dataclasses
from collections.abc import Callable
from typing import Any

import tensorflow as tf
import tf_sluice as sluice

from benchmarks import dialects
from benchmarks.cases import Program

Call = Callable[[], Any]

tf.get_logger().setLevel("ERROR")  # It takes each new case for a retrace, and warns.


@dataclasses.dataclass(frozen=True)
class TensorFlowEngine:
    """Runs a program in a `tf.function`. Its calls must be made inside `scope()`."""

    control: dialects.TensorFlowControl
    jit_compile: bool = False
    scope: Callable[[], contextlib.AbstractContextManager[Any]] = contextlib.nullcontext

    def function(self, program: Program, differentiate: bool) -> Any:
        def forward(*inputs: tf.Tensor) -> Any:
            return program.run(self.control, tf, *inputs)

        def value_and_gradient(*inputs: tf.Tensor) -> Any:
            trained = inputs[: program.trained]
            with tf.GradientTape() as tape:
                tape.watch(trained)
                loss = tf.reduce_sum(tf.square(forward(*inputs)))
            return loss, [tf.convert_to_tensor(g) for g in tape.gradient(loss, trained)]

        # AutoGraph caches its work, which would favour every engine but the first.
        return tf.function(
            value_and_gradient if differentiate else forward,
            jit_compile=self.jit_compile,
            autograph=False,
        )

    def prepare(self, program: Program, differentiate: bool) -> Call:
        function = self.function(program, differentiate)
        inputs = [tf.constant(x) for x in program.inputs]
        return lambda: function(*inputs)


class JaxEngine:
    scope = contextlib.nullcontext

    def function(self, program: Program, differentiate: bool) -> Any:
        import jax

        def forward(*inputs: Any) -> Any:
            return program.run(dialects.jax_control(), dialects.jax_arrays(), *inputs)

        value_and_gradient = jax.value_and_grad(
            lambda *inputs: (forward(*inputs) ** 2).sum(), tuple(range(program.trained))
        )
        return jax.jit(value_and_gradient if differentiate else forward)

    def prepare(self, program: Program, differentiate: bool) -> Call:
        import jax

        function = self.function(program, differentiate)
        inputs = jax.device_put(program.inputs)
        return lambda: jax.block_until_ready(function(*inputs))


_STOCK, _SLUICE = dialects.TensorFlowControl(tf), dialects.TensorFlowControl(sluice)

ENGINES: dict[str, TensorFlowEngine | JaxEngine] = {
    "stock": TensorFlowEngine(_STOCK),
    "sluice": TensorFlowEngine(_SLUICE),
    "enabled": TensorFlowEngine(_STOCK, scope=sluice.enable),
    "steps": TensorFlowEngine(dialects.TensorFlowControl(sluice, jit_compile=False)),
    "xla": TensorFlowEngine(_STOCK, jit_compile=True),
    "sluice_xla": TensorFlowEngine(_SLUICE, jit_compile=True),
    "jax": JaxEngine(),
}

_COMPILABLE = ("stock", "sluice", "steps", "xla", "sluice_xla", "jax")
SUITE_ENGINES = {
    "forward": _COMPILABLE,
    "gradient": (*_COMPILABLE, "enabled"),
    "scalar": _COMPILABLE,
    "dynamic": _COMPILABLE,
    "uncompilable": ("stock", "sluice", "steps"),
    "clients": ("stock", "enabled"),
}


def engines_for(suite: str, requested: list[str] | None) -> list[str]:
    """The engines that run `suite`. Stock comes first: the others are checked against it."""
    if requested is None:
        return [name for name in ENGINES if name in SUITE_ENGINES[suite]]
    possible = {*SUITE_ENGINES[suite], "enabled"}
    return [name for name in ENGINES if name in possible & {"stock", *requested}]
