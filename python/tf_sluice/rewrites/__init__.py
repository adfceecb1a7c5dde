"""Rewrites that make a loop faster and keep its meaning."""

from tf_sluice.rewrites.pipeline import rewrite_loop

__all__ = ["rewrite_loop"]
