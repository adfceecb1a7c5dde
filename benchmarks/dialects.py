"""Lets one definition of an algorithm run on TensorFlow, Sluice and JAX.

A case uses TensorFlow's names. For JAX each name maps to what a JAX user would write, so that
counted loops become `fori_loop` or `scan` and stay differentiable.
"""

import functools
from collections.abc import Callable
from types import SimpleNamespace
from typing import Any

import tensorflow as tf


class TensorFlowControl:
    """The constructs of `tf` or `tf_sluice`, each given `options`, and two common loop forms."""

    def __init__(self, module: Any, **options: Any) -> None:
        self._module, self._options = module, options

    def __getattr__(self, name: str) -> Callable[..., Any]:
        return functools.partial(getattr(self._module, name), **self._options)

    def repeat(self, count: int, step: Callable[[Any], Any], state: Any) -> Any:
        """Applies `step` `count` times. Stock XLA gradients need the explicit maximum."""
        body = lambda i, state: (i + 1, step(state))
        return self.while_loop(lambda i, _: i < count, body, (0, state), maximum_iterations=count)[
            1
        ]

    def over_time(self, step: Callable[[Any, Any], Any], xs: Any, state: Any) -> Any:
        """A `while_loop` that reads `xs[t]` and writes each output to a TensorArray."""
        count = xs.shape[0]

        def body(t: Any, state: Any, outputs: Any) -> Any:
            state, output = step(state, xs[t])
            return t + 1, state, outputs.write(t, output)

        start = (0, state, tf.TensorArray(xs.dtype, count))
        end = self.while_loop(lambda t, *_: t < count, body, start, maximum_iterations=count)
        return end[2].stack()


def jax_control() -> SimpleNamespace:
    from jax import lax

    def scan(step: Any, xs: Any, state: Any, reverse: bool = False) -> Any:
        return lax.scan(lambda state, x: (step(state, x),) * 2, state, xs, reverse=reverse)[1]

    return SimpleNamespace(
        cond=lax.cond,
        scan=scan,
        map_fn=lax.map,
        foldl=lambda step, xs, state: lax.scan(lambda s, x: (step(s, x), None), state, xs)[0],
        while_loop=lambda test, body, state: lax.while_loop(
            lambda s: test(*s), lambda s: body(*s), state
        ),
        repeat=lambda count, step, state: lax.fori_loop(0, count, lambda _, s: step(s), state),
        over_time=lambda step, xs, state: lax.scan(step, state, xs)[1],
    )


def jax_arrays() -> SimpleNamespace:
    import jax
    import jax.numpy as jnp

    same_name = "abs equal exp eye int32 maximum ones pad roll sin split sqrt tanh transpose zeros"
    return SimpleNamespace(
        **{name: getattr(jnp, name) for name in same_name.split()},
        argmax=lambda x, axis, dtype: jnp.argmax(x, axis).astype(dtype),
        complex=lambda real, imaginary: real + 1j * imaginary,
        concat=jnp.concatenate,
        gather=lambda table, indices: table[indices],
        linalg=SimpleNamespace(
            diag_part=jnp.diagonal,
            matvec=lambda a, x, transpose_a=False: x @ a if transpose_a else a @ x,
        ),
        matmul=lambda a, b, transpose_b=False: a @ (b.T if transpose_b else b),
        math=SimpleNamespace(unsorted_segment_sum=jax.ops.segment_sum),
        nn=SimpleNamespace(
            **vars(jax.nn),
            conv2d=lambda x, kernel, stride, padding: jax.lax.conv_general_dilated(
                x, kernel, (stride, stride), padding, dimension_numbers=("NHWC", "HWIO", "NHWC")
            ),
        ),
        reduce_logsumexp=jax.nn.logsumexp,
        reduce_max=jnp.max,
        reduce_sum=jnp.sum,
        sigmoid=jax.nn.sigmoid,
        signal=jnp.fft,
    )
