"""TF1 models: their files, their conversion, and loading them as functions."""
