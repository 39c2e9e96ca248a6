import mlx.core as mx
import pytest

from tools.synthetic import random_vision_model


@pytest.fixture(scope="session")
def bytewise(tmp_path_factory):
    """A model with a token for each byte. The random models that take its vocabulary are quick to load and to run."""
    folder = tmp_path_factory.mktemp("bytewise")
    random_vision_model.build(folder)
    return folder


@pytest.fixture(params=["on", "off"], ids=["block recurrence", "a Mac's recurrence"])
def either_recurrence(request, monkeypatch):
    """Runs a test with the CPU's block solve, and again with mlx-lm's recurrence, which is all that a Mac runs."""
    monkeypatch.setenv("QMLXD_BLOCK_RECURRENCE", request.param)


@pytest.fixture
def no_compiler():
    """On a CPU, each new shape of a compiled function would run the C++ compiler."""
    mx.disable_compile()
    yield
    mx.enable_compile()
