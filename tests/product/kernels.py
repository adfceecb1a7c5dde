from tf_sluice.library import native


def observe(call):
    """The result of `call`, and whether any construct ran on Sluice's kernels meanwhile."""
    native.start_recording()
    try:
        result = call()
    finally:
        records = native.stop_recording()
    return result, any(record["calls"] for record in records)
