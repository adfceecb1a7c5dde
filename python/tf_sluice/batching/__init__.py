"""Runs loops and conditionals on many rows at once. Importing this registers it with pfor."""

from tf_sluice.batching.registration import convert

__all__ = ["convert"]
