import pytest

from tests.support import scripted
from tools import scripted_model
from tools.synthetic import random_vision_model


@pytest.fixture(scope="session")
def model(tmp_path_factory):
    """The scripted model, with a prediction head and a tower of several blocks."""
    folder = scripted.build(tmp_path_factory.mktemp("seeing"))
    scripted_model.add_mtp(folder)
    scripted_model.add_tower(folder, depth=3)
    return folder


@pytest.fixture(scope="session")
def random_model(tmp_path_factory):
    folder = tmp_path_factory.mktemp("random-vision")
    random_vision_model.build(folder)
    return folder
