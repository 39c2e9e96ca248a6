"""What is read from a model's folder, and the side files that name its tree."""

import json
import os
import re
import shutil
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import mlx.core as mx
import pytest
from structlog.testing import capture_logs

from qmlxd.core.errors import UserError
from qmlxd.ctl.views import cache as cache_views
from qmlxd.engine.engine import MlxEngine
from qmlxd.engine.loading.tokenizer import load_tokenizer_bundle
from qmlxd.models import fingerprint
from qmlxd.models.fingerprint import FileWatch, fingerprints
from qmlxd.models.locate import locate
from qmlxd.settings import settings
from qmlxd.settings.settings import Settings
from qmlxd.store.admin import listing
from qmlxd.store.admin.maintenance import Maintenance
from qmlxd.store.disk.folder import read_info
from tests.support import TAIL, Local, prose, user
from tests.support.engine.families import FAMILIES, build
from tools.process import PATIENCE


@pytest.fixture
def hashed(monkeypatch):
    """The files that have been read whole."""
    paths = []
    hash_of = fingerprint._hash_of
    monkeypatch.setattr(fingerprint, "_hash_of", lambda path: paths.append(path) or hash_of(path))
    return paths


def folder_with(folder, *shards, index=None):
    folder.mkdir()
    for name in ("config.json", *shards):
        (folder / name).write_text(f"{folder.name} {name}")
    if index:
        weight_map = {f"tensor{number}": file for number, file in enumerate(index)}
        (folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": weight_map}))
    return folder


def test_models_that_are_opened_at_once_are_each_hashed_once(tmp_path, hashed, monkeypatch):
    folders = [folder_with(tmp_path / f"m{number}", "model.safetensors") for number in range(4)]
    together = threading.Barrier(len(folders), timeout=PATIENCE)
    hash_of = fingerprint._hash_of
    with monkeypatch.context() as patch, ThreadPoolExecutor(len(folders)) as pool:
        patch.setattr(fingerprint, "_hash_of", lambda path: (together.wait(), hash_of(path))[1])
        first = list(pool.map(lambda folder: fingerprints(folder, tmp_path / "weights.json"), folders))
    assert [fingerprints(folder, tmp_path / "weights.json") for folder in folders] == first
    assert len(hashed) == len(set(hashed)) == 8


def overwrite(file, place, data):
    """In place, with the mtime put back."""
    before = file.stat()
    time.sleep(0.02)  # the file system's clock must tick
    with file.open("r+b") as opened:
        opened.seek(place)
        opened.write(data)
    os.utime(file, ns=(before.st_atime_ns, before.st_mtime_ns))


def test_a_chmod_costs_no_hashing_and_one_new_byte_under_the_old_mtime_is_noticed(tmp_path, hashed):
    shard = folder_with(tmp_path / "model", "model.safetensors") / "model.safetensors"
    os.truncate(shard, 32 * 2**20)
    first = fingerprints(shard.parent, tmp_path / "weights.json")
    watch = FileWatch([shard])

    def changes():
        return watch.has_changed(shard), fingerprints(shard.parent, tmp_path / "weights.json") != first

    hashed.clear()
    shard.chmod(0o600)
    assert (changes(), hashed) == ((False, False), [])
    overwrite(shard, 300_000, b"\0")
    assert changes() == (False, False)
    shard.chmod(0o640)
    assert changes() == (False, False)
    overwrite(shard, 300_000, b"\1")
    assert changes() == (True, True)


def test_no_damaged_byte_of_the_remembered_hashes_changes_a_fingerprint(tmp_path):
    folder = folder_with(tmp_path / "model", "model.safetensors")
    hashes = tmp_path / "weights.json"
    first = fingerprints(folder, hashes)
    sound = hashes.read_bytes()
    for place, byte in enumerate(sound):
        hashes.write_bytes(sound[:place] + bytes([byte ^ 1]) + sound[place + 1 :])
        assert fingerprints(folder, hashes) == first


def test_beside_a_users_own_weights_json_each_file_is_hashed_once_and_there_is_one_warning(tmp_path, hashed):
    folder = folder_with(tmp_path / "model", "model.safetensors")
    theirs = tmp_path / "weights.json"
    theirs.write_text('{"alice": 61.5}')
    with capture_logs() as logs:
        first = fingerprints(folder, theirs)
        assert fingerprints(folder, theirs) == first
        assert [path.name for path in hashed] == ["config.json", "model.safetensors"]
        (folder / "model.safetensors").write_text("other weights")
        assert fingerprints(folder, theirs) != first
    assert [line["file"] for line in logs] == [str(theirs)]


def without_checksum(sound):
    return sound.partition(b',"checksum"')[0] + b"}"


DAMAGES = {
    "empty": lambda sound: b"",
    "missing": lambda sound: None,
    "a digit of the probe": lambda sound: re.sub(rb'(?<="probe":\[\[)-?\d', b"77", sound),
    "from before checksums": without_checksum,
    "the format, from before checksums": lambda sound: without_checksum(sound).replace(b'"1"', b'"7"'),
}


@pytest.mark.parametrize("damage", DAMAGES)
def test_a_tree_outlives_its_tree_json_and_gets_its_probe_back(model, tmp_path, damage):
    messages = [user(prose(100))]
    with Local(model, tmp_path) as local:
        local.ask(messages, max_tokens=1)
    (file,) = tmp_path.glob("tree-*/tree.json")
    sound = file.read_bytes()
    file.unlink()
    if (damaged := DAMAGES[damage](sound)) is not None:
        file.write_bytes(damaged)

    with Local(build("llama", model, tmp_path / "llama"), tmp_path) as local:
        unloaded = local._loop.call(local.loader.open, model, Settings(model=str(model)))
        assert unloaded.store.path == file.parent  # so neither eviction nor prune takes it for nobody's
    with Local(model, tmp_path) as local:
        assert local.ask(messages, max_tokens=1).computed <= TAIL
    assert file.read_bytes() == sound


def test_a_tree_whose_owner_cannot_be_told_outlasts_a_plain_prune(model, tmp_path):
    messages = [user(prose(100))]
    with Local(model, tmp_path) as local:
        local.ask(messages, max_tokens=1)
    (file,) = tmp_path.glob("tree-*/tree.json")
    sound, info = file.read_bytes(), read_info(file.parent)
    for place in range(0, len(sound), 11):
        file.write_bytes(sound[:place] + bytes([sound[place] ^ 1]) + sound[place + 1 :])
        found = read_info(file.parent)
        assert not found or (found.format, found.model, found.probe) == (info.format, info.model, info.probe)

    file.write_text("")
    with Local(build("llama", model, tmp_path / "llama"), tmp_path) as local:
        assert Maintenance(local.loader.stores.folder, [local.store]).prune()["sessions_made_cold"] == []
    titles = [str(part) for part in cache_views.cache(listing.ls(tmp_path, [])).renderables]
    assert f"{file.parent.name} (model unknown)" in titles
    with Local(model, tmp_path) as local:
        assert local.ask(messages, max_tokens=1).computed <= TAIL


def test_a_model_whose_weights_give_nan_fails_its_load(model, tmp_path):
    file = build("llama", model, tmp_path / "model") / "model.safetensors"
    weights = mx.load(str(file))
    weights["model.norm.weight"] *= mx.nan
    mx.eval(weights)
    mx.save_safetensors(str(file), weights, {"format": "mlx"})
    with pytest.raises(UserError, match="not numbers"):
        Local(file.parent, tmp_path / "cache")


def numbered(spelling, numbers, total):
    return [spelling.format(f"{number:05}-of-{total:05}") for number in numbers]


@pytest.mark.parametrize("spelling", ["model-{}.safetensors", "model.safetensors-{}.safetensors"])
@pytest.mark.parametrize(
    ("present", "indexed", "total", "is_whole"),
    [
        ([1], [1, 2], 2, False),
        ([1], None, 2, False),
        ([1, 2], None, 2, True),
        ([0, 1], [0, 1, 2], 2, False),
        ([1, 2], [1, 2], 5, True),
    ],
)
def test_the_index_says_which_shards_make_a_model(tmp_path, spelling, present, indexed, total, is_whole):
    index = indexed and numbered(spelling, indexed, total)
    folder = folder_with(tmp_path / "model", *numbered(spelling, present, total), index=index)
    if is_whole:
        assert locate(str(folder)) == folder
    else:
        with pytest.raises(UserError, match="it has no"):
            locate(str(folder))


def test_an_index_that_was_left_from_before_a_conversion_is_ignored(tmp_path):
    folder = folder_with(tmp_path / "model", "model.safetensors", index=numbered("model-{}.safetensors", [1, 2], 2))
    assert locate(str(folder)) == folder


@pytest.mark.parametrize("name", ["chat_template.json", "processor_config.json"])
def test_a_template_in_the_processors_file_serves_with_its_tool_parser(model, tmp_path, name):
    folder = shutil.copytree(model, tmp_path / "model")
    template = load_tokenizer_bundle(model).tokenizer.chat_template
    (folder / name).write_text(json.dumps({"chat_template": "{{ 'the tokenizer has its own' }}"}))
    assert load_tokenizer_bundle(folder).tokenizer.chat_template == template

    (folder / "chat_template.jinja").unlink(missing_ok=True)
    config = json.loads((folder / "tokenizer_config.json").read_text())
    config.pop("chat_template", None)
    config.pop("tool_parser_type", None)
    (folder / "tokenizer_config.json").write_text(json.dumps(config))
    (folder / name).write_text(json.dumps({"chat_template": template}))
    with Local(folder, tmp_path / "cache") as local:
        assert local.ask([user("Hi.")]).text == "Hello there."
        assert local.served_model.takes_tools


@pytest.mark.parametrize("family", ["deepseek_v3", "kimi_vl"])
def test_a_model_with_a_latent_cache_gets_no_drafts(model, tmp_path, monkeypatch, family):
    latent = {"kv_lora_rank": 32, "q_lora_rank": 32, "qk_rope_head_dim": 32, "qk_nope_head_dim": 32, "v_head_dim": 32}
    monkeypatch.setitem(FAMILIES, "deepseek_v3", latent)
    folder = build("deepseek_v3", model, tmp_path / "model")
    if family == "kimi_vl":
        text_config = json.loads((folder / "config.json").read_text())
        (folder / "config.json").write_text(json.dumps({"model_type": family, "text_config": text_config}))
        weights = mx.load(str(folder / "model.safetensors"))
        mx.eval(weights)
        mx.save_safetensors(str(folder / "model.safetensors"), {f"language_model.{k}": v for k, v in weights.items()})
    assert not MlxEngine(folder, Settings()).describe().can_draft


@pytest.mark.parametrize(
    ("top", "own", "contexts"),
    [(200_000, None, (200_000, 40_000)), (9000, None, (9000, 9000)), (9000, 50_000, (9000, 50_000))],
)
def test_the_top_context_only_caps_another_model(model, other_model, tmp_path, top, own, contexts):
    lines = [f'model = "{model}"', f"max_context = {top}", "[models.other]", f'model = "{other_model}"']
    (tmp_path / "config.toml").write_text("\n".join([*lines, f"max_context = {own}" if own else ""]))
    named = settings.load({}, str(tmp_path / "config.toml"), {}).by_name().values()
    assert tuple(MlxEngine(locate(each.model), each).describe().plan.context for each in named) == contexts
