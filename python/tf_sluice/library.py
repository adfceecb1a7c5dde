"""Loads the op library, then the extension module that calls into it."""

import importlib
import pathlib
from typing import Any

import tensorflow as tf

tf.load_library(str(pathlib.Path(__file__).with_name("libsluice.so")))
native: Any = importlib.import_module("tf_sluice._native")
