"""Runs each pytest file as a Bazel test."""

def pytest_files(name, srcs, support, data):
    """Declares one test per file in `srcs`, and a suite `name` of them all.

    Args:
      name: the suite.
      srcs: pytest files.
      support: Python files that the tests import.
      data: other files that the tests read.
    """
    for src in srcs:
        native.py_test(
            name = src.removesuffix(".py"),
            srcs = [src] + support,
            main = "run_pytest.py",
            args = ["$(location %s)" % src],
            data = data + ["//:pyproject.toml"],
            legacy_create_init = False,
            timeout = "long",
            deps = ["//python/tf_sluice"],
        )
    native.test_suite(name = name, tests = [src.removesuffix(".py") for src in srcs])
