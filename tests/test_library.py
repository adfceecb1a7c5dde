from tf_sluice.library import native


def test_importing_does_not_enable():
    assert not native.is_enabled()
