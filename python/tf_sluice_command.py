"""Starts the `sluice` command. It lies outside the package, which imports TensorFlow at once."""

import os


def run() -> None:
    # As it loads, TensorFlow prints notices that no setting turns off. They would bury our errors.
    stderr = os.dup(2)
    with open(os.devnull, "wb") as nowhere:
        os.dup2(nowhere.fileno(), 2)
    try:
        os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "3")
        from tf_sluice.cli import main
    finally:
        os.dup2(stderr, 2)
        os.close(stderr)
    main.run()
