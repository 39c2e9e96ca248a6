import pytest

from tools.synthetic import random_vision_model


@pytest.fixture(scope="session")
def halvable(tmp_path_factory):
    """A random hybrid MoE with a tower. Its one KV head is shared, and its vocabulary does not divide."""
    folder = tmp_path_factory.mktemp("halvable")
    random_vision_model.build(folder, linear_num_key_heads=2, linear_num_value_heads=4, vocab_size=321)
    return folder
