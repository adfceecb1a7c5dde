import pytest
import tensorflow as tf
from tf_sluice import library


def test_importing_does_not_enable():
    assert not library.native.is_enabled()


def test_another_tensorflow_is_refused_with_what_to_install():
    with pytest.raises(ImportError, match=f"2.19.0 is installed.*tensorflow=={tf.__version__}"):
        library.check_version(library.PATH, "2.19.0")


def test_a_missing_library_is_named(tmp_path):
    with pytest.raises(ImportError, match=r"libsluice\.so is missing.*make native"):
        library.check_version(tmp_path / "libsluice.so", tf.__version__)
