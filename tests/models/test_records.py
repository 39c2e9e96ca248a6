"""What `rm` deletes, what `use` writes and what is recommended, with no daemon."""

import codecs
import re
import shlex
import sys
from dataclasses import replace
from pathlib import Path
from types import SimpleNamespace

import pytest
from huggingface_hub import constants

from qmlxd.core.errors import UserError
from qmlxd.core.monitoring.status import ModelStatus
from qmlxd.core.units import GiB, format_bytes
from qmlxd.ctl.models import config_file, recommended
from qmlxd.ctl.models.setup import Setup
from qmlxd.daemon.admin.model_commands import started_with
from qmlxd.models.downloads.pulled import BeingPulledError, PulledModels
from qmlxd.models.downloads.removal import Removal
from qmlxd.models.names import match_name
from qmlxd.settings.settings import DEFAULT_MODEL, Settings
from tests.support import ROOT
from tests.support.engine.machines import on_a_mac
from tests.support.processes.stand_ins import Account, Hub

NAME = "some/where"
TABLES = '[models.a]  # "model = 1"\nmodel   = "a/b"\n\n[models."b.c"]\n[models.a.x]\nmodel = "a"'


def test_an_exact_name_wins_over_another_letter_case():
    names = ["Big", "big"]
    assert [match_name(typed, names) for typed in ("big", "Big", "BIG", "bigger")] == ["big", "Big", "Big", None]


@pytest.mark.parametrize("newline", ["\n", "\r\n"])
@pytest.mark.parametrize(
    ("mark", "encoding"),
    [
        (b"", "utf-8"),
        (codecs.BOM_UTF8, "utf-8"),
        (codecs.BOM_UTF16_LE, "utf-16-le"),
        (codecs.BOM_UTF16_BE, "utf-16-be"),
    ],
)
def test_use_changes_one_value_and_no_other_byte(mark, encoding, newline):
    def saved(text):
        return mark + text.replace("\n", newline).encode(encoding)

    around = '# é\n#model = "x"\n\tport=0x50\n  "model"\t=  {}   # why\n\n\n' + TABLES
    assert config_file.with_model(saved(around.format("'''old'''")), NAME) == saved(around.format(f'"{NAME}"'))
    assert config_file.with_model(saved("model = 'x'"), "it's") == saved('model = "it\'s"')
    assert config_file.with_model(saved(TABLES), 'a"b') == saved(f'model = "a\\"b"\n{TABLES}')


def test_use_keeps_a_link_and_a_mode_and_writes_nothing_that_the_daemon_would_refuse(tmp_path):
    real = tmp_path / "dotfiles/qmlxd.toml"
    config_file.set_model(real, "a/b")
    real.write_text(before := real.read_text() + '[models.small]\nmodel = "c/d"\nresident = true\n')
    real.chmod(0o640)
    link = tmp_path / "config.toml"
    link.symlink_to(real)
    config_file.set_model(link, NAME)
    with pytest.raises(UserError, match="resident"):
        config_file.set_model(link, "small")
    assert (link.is_symlink(), real.stat().st_mode & 0o777) == (True, 0o640)
    assert real.read_text() == before.replace("a/b", NAME)
    assert list(real.parent.iterdir()) == [real]


def test_use_says_what_overrides_the_file_and_what_else_follows_the_default(model, other_model, tmp_path):
    account = Account(tmp_path)
    config = account.home / "config.toml"
    config.write_text('served_model_name = "main"\n[models.quiet]\ndefault_thinking = "off"\n')
    account.plist.parent.mkdir(parents=True)
    arguments = ["--config", str(config), "--port", "1234"]
    account.plist.write_text(account.ctl("service", "install", "--dry-run", model, *arguments).stdout)
    used = account.report("use", other_model, QMLXD_MODEL="a/b")
    assert [shlex.split(each["command"]) for each in used["overrides"]] == [
        ["unset", "QMLXD_MODEL"],
        ["HF_HUB_OFFLINE=1", "qmlxctl", "service", "install", *arguments],
    ]
    assert [each.split()[0] for each in used["also_applies"]] == ["served_model_name:", "[models.quiet]"]
    assert "is a preset" in account.ctl("use", "QUIET").stderr
    assert "qmlxctl pull no/where" in account.ctl("use", "no/where").stderr
    assert "folder of yours" in account.ctl("rm", "--yes", other_model).stderr
    assert config.read_text().startswith(f'model = "{other_model}"\nserved')

    config.write_text(before := f'served_model_name = "main"\n[models.main]\nmodel = "{model}"\n')
    assert "remove served_model_name" in account.ctl("use", other_model).stderr
    assert config.read_text() == before


def test_the_command_for_a_daemon_in_the_foreground_keeps_its_flags_and_hides_its_key(monkeypatch):
    monkeypatch.setattr(sys, "argv", ["qmlxd", "serve", "--port", "1", "a/b", "--api-key", "k1", "--api-key=k1"])
    assert started_with()["arguments"] == ["serve", "--port", "1", "--api-key", "YOUR_KEY", "--api-key=YOUR_KEY"]


@pytest.mark.parametrize(
    "typed",
    [
        " some/where/ ",
        "hf://some/where",
        "hf.co/some/where/tree/main",
        "https://www.huggingface.co/some/where?library=mlx",
        "https://huggingface.co/some/where/blob/main/README.md#use",
    ],
)
def test_a_name_may_be_typed_as_it_was_copied(typed, tmp_path):
    setup = Setup(None, None, None, Settings(), PulledModels(tmp_path), None)
    assert setup.resolve(typed)[0] == NAME
    assert [setup.resolve(path)[0] for path in ("./a/b/", "../a/", "a/b/c")] == ["./a/b/", "../a/", "a/b/c"]
    with pytest.raises(UserError, match="empty"):
        setup.resolve(" ")


@pytest.fixture
def account(other_model, tmp_path):
    with Hub() as hub:
        hub.add_folder(NAME, other_model)
        it = Account(tmp_path)
        it.env |= hub.env | {"HF_HUB_CACHE": str(tmp_path / "hub"), "QMLXD_HOME": str(tmp_path / "qmlxd")}
        yield it


def files_in(folder):
    return {file for file in folder.rglob("*") if file.is_symlink() or file.is_file()}


def test_rm_leaves_a_model_that_was_in_the_hubs_cache_before_the_pull(account, tmp_path):
    account.report("pull", "--force", NAME, QMLXD_HOME=str(tmp_path / "another tool"))
    before = files_in(tmp_path / "hub")
    repo = tmp_path / "hub/models--some--where"
    assert f"remove the folder {repo}" in account.ctl("rm", "--yes", NAME).stderr
    assert str(repo) in account.ctl("pull", "--force", "https://huggingface.co/SOME/where").stdout
    assert [model.name for model in PulledModels(tmp_path / "qmlxd/state/pulled").served()] == [NAME]
    said = account.ctl("rm", "--yes", NAME).stdout
    size = format_bytes(sum(file.stat().st_size for file in (repo / "blobs").iterdir()))
    assert f"remove the folder {repo}\n" in said
    assert said.endswith(f"freed 0 B. {size} of its files are still on disk.\n")
    assert files_in(tmp_path / "hub") == before


def test_rm_leaves_other_revisions_and_the_users_own_files(account, tmp_path):
    snapshot = Path(account.report("pull", "--force", NAME.upper())["folder"])
    assert snapshot.parents[1].name == "models--some--where"  # as the hub spells it
    farm = tmp_path / "farm"
    farm.mkdir()
    (farm / "model.safetensors").symlink_to(snapshot / "model.safetensors")
    (tmp_path / "qmlxd/config.toml").write_text(f"models.mine.model = '{farm}'")
    assert "[models.mine]" in account.ctl("rm", "--yes", NAME).stderr

    other = snapshot.with_name("d" * 40) / "model.safetensors"
    other.parent.mkdir()
    other.symlink_to((snapshot / other.name).readlink())
    mine = tmp_path / "mine.json"
    mine.write_text("{}")
    for name in ("config.json", "tokenizer.json"):
        (snapshot / name).unlink()
    (snapshot / "config.json").symlink_to(mine)
    (snapshot / "tokenizer.json").write_text("edited")
    (kept,) = account.report("rm", "--yes", NAME)["kept"]
    assert kept["bytes"] == other.stat().st_size + len("edited")
    repo = snapshot.parents[1]
    assert files_in(repo / "snapshots") == {other, snapshot / "config.json", snapshot / "tokenizer.json"}
    assert files_in(repo / "blobs") == {other.resolve()}
    assert mine.exists()


def test_a_record_cannot_lead_rm_out_of_the_models_cache_folder(tmp_path, monkeypatch):
    monkeypatch.setattr(constants, "HF_HUB_DISABLE_SYMLINKS", True)  # so that a plain file counts as fetched
    mine = tmp_path / "mine/config.json"
    mine.parent.mkdir()
    mine.write_text("{}")
    snapshots = tmp_path / "models--some--where/snapshots"
    (snapshots / "plain").mkdir(parents=True)
    (snapshots / "plain/config.json").write_text("{}")
    (snapshots / "linked").symlink_to(mine.parent)
    pulled = PulledModels(tmp_path / "pulled")
    with pulled.editing(NAME, wait=False) as record:
        record.add_files([mine, *(snapshots / each / mine.name for each in ("plain", "linked", "../../mine"))])
        with pytest.raises(BeingPulledError), pulled.editing(NAME.upper(), wait=False):
            pass
    assert Removal(pulled.find(NAME)).files == [snapshots / "plain/config.json"]


@pytest.mark.parametrize("candidate", recommended.candidates(), ids=lambda each: each.name)
def test_the_recommended_models_sizes_are_the_engines(candidate):
    name = re.sub("mlx-community/|-MLX|-4bit", "", candidate.name)
    assert replace(candidate.dims, weight_bytes=0) == replace(on_a_mac(name), weight_bytes=0)


def test_the_readme_names_each_recommended_model_with_the_smallest_mac_that_it_fits():
    rows = {}
    for memory in (16, 24, 32, 36, 48, 64, 96, 128, 192, 256, 512):
        for each in recommended.recommend(None, memory)["models"]:
            size = format_bytes(each["size_bytes"])
            rows.setdefault(each["name"], f"| {memory} GB | `{each['name']}` | {size} | {each['context']:,} |")
    assert len(rows) == len(recommended.candidates())
    assert re.findall(r"^\| \d+ GB \|.*", (ROOT / "README.md").read_text(), re.MULTILINE) == list(rows.values())


def test_only_a_large_mac_on_the_built_in_default_hears_of_larger_models():
    def larger(model, working_set_gib):
        memory = SimpleNamespace(working_set_bytes=working_set_gib * GiB)
        models = [ModelStatus(model, model, True, "loaded")]
        return recommended.larger_than_the_default(SimpleNamespace(models=models, memory=memory, cluster=None))

    assert larger(DEFAULT_MODEL, 96)[-1] == "mlx-community/Qwen3.8-Flash-Next-4bit"
    assert larger(DEFAULT_MODEL, 6) == larger("my/choice", 96) == []
