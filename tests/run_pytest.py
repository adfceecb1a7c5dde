"""The entry point of each Bazel test."""

import os
import sys

import pytest

sys.exit(pytest.main([*sys.argv[1:], f"--junitxml={os.environ['XML_OUTPUT_FILE']}"]))
