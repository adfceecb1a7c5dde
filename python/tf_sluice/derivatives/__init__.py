"""Derivatives of loops and conditionals. Importing this registers them with TensorFlow."""

from tf_sluice.derivatives import registration  # noqa: F401
