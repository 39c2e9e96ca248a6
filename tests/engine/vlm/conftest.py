from functools import cache

import mlx.core as mx
import pytest

pytest.importorskip("mlx_vlm", reason="the extra qmlxd[vlm] is not installed")

from tools.synthetic import vlm_models


@pytest.fixture(scope="session")
def model_of(tmp_path_factory):
    """Gives the folder of a family's tiny model, which tests must not change."""
    return cache(lambda family: vlm_models.build(tmp_path_factory.mktemp(family), family))


@pytest.fixture(autouse=True)
def not_compiled():
    """As the engine has it for these models on a CPU, but for their references too."""
    mx.disable_compile()
