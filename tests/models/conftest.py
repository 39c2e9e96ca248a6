import json
import shutil

import pytest

from tests.support import SLOW_TO_LOAD, scripted
from tests.support.processes.stand_ins import Hub
from tools import scripted_model
from tools.process import Daemon


@pytest.fixture(scope="session")
def other_model(tmp_path_factory):
    folder = tmp_path_factory.mktemp("other")
    scripted.build(folder, {"CUE_HELLO": (["Hm."], ["Other", " speaking."])}, scripted_model.TEMPLATE)
    config = json.loads((folder / "config.json").read_text())
    config["text_config"]["max_position_embeddings"] = 40_000
    (folder / "config.json").write_text(json.dumps(config))
    return folder


@pytest.fixture(scope="session")
def hub():
    with Hub() as it:
        yield it


@pytest.fixture(scope="session")
def daemon(model, other_model, hub, tmp_path_factory):
    """Two models and a preset; one whose weights are cut short, one with no tokenizer, and two that are not here."""
    home = tmp_path_factory.mktemp("home")
    weights = shutil.copytree(other_model, home / "cut") / "model.safetensors"
    weights.write_bytes(weights.read_bytes()[:-5000])
    (shutil.copytree(other_model, home / "mute") / "tokenizer.json").write_text("{")
    (home / "config.toml").write_text(f"""
        max_context = 262144
        [models.other]
        model = "{other_model}"
        [models.qwen3.5-quiet]
        default_thinking = "off"
        [models.short]
        max_context = 1000
        [models.cut]
        model = "./cut"
        [models.mute]
        model = "./mute"
        [models.absent]
        model = "no/where"
        [models.later]
        model = "some/where"
    """)
    env = hub.env | {"HF_HOME": str(home / "hub")}
    with Daemon(model, home, "--served-model-name", "main", command=SLOW_TO_LOAD, env=env) as it:
        yield it
