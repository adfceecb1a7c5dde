"""Fast, differentiable control flow for TensorFlow."""

from tf_sluice import library  # noqa: F401
