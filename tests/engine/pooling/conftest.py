import json
import shutil
from functools import cache
from importlib.util import find_spec

import pytest

from qmlxd.core.errors import UserError
from qmlxd.core.pooling import EmbedRequest, RerankRequest
from qmlxd.engine.pooling.model import PoolingModel
from qmlxd.models.locate import locate
from qmlxd.models.task import task_of
from qmlxd.util.steps import finish
from tools.synthetic import pooling_models


def load(folder):
    return PoolingModel(folder, task_of(folder))


def embed(model, inputs, **fields):
    return finish(model.run(EmbedRequest("", inputs, **fields)))


def rerank(model, query, documents, **fields):
    return finish(model.run(RerankRequest("", query, documents, **fields)))


def edit(path, **changes):
    pooling_models.write_json(path, (json.loads(path.read_text()) if path.exists() else {}) | changes)


@pytest.fixture(autouse=True)
def not_compiled(no_compiler):
    pass


@pytest.fixture(scope="session")
def folder_of(tmp_path_factory):
    """Gives the folder of a tiny model or of the hub's, which tests must not change."""
    parent = tmp_path_factory.mktemp("pooling")

    @cache
    def find(name):
        if "qwen" not in name.lower() and not find_spec("mlx_vlm"):
            pytest.skip("the extra qmlxd[vlm] is not installed")
        try:
            return locate(name) if "/" in name else pooling_models.build(parent, name)
        except UserError as error:
            pytest.skip(f"the hub cannot be reached: {error}")

    return find


@pytest.fixture(scope="session")
def tiny(folder_of):
    return cache(lambda name: load(folder_of(name)))


@pytest.fixture
def copy_of(folder_of, tmp_path):
    return lambda name, new_name=None: shutil.copytree(folder_of(name), tmp_path / (new_name or name))
