"""What `doctor` and `pull` say of a hub model from its config, template and tokenizer, before any weight is fetched."""

import json
import shutil
import sys
from pathlib import Path

import pytest
from huggingface_hub import constants

from qmlxd.core.errors import UserError
from qmlxd.core.units import GiB
from qmlxd.ctl.doctor import before_download, model_checks, probe, tool_calls
from qmlxd.daemon.admin import probes
from qmlxd.engine import device
from qmlxd.models import libraries
from qmlxd.models.downloads.download import Download
from qmlxd.models.locate import locate
from qmlxd.settings.settings import Settings
from tests.support.engine import published_configs
from tests.support.processes.stand_ins import Account, Hub, script
from tests.support.replies import parrots
from tools.process import BIN
from tools.synthetic import family_models

NAME = "somebody/some-model"
CHOSEN = Settings(model=NAME)
INSPECT = probe.inspect
KIMI = {"tokenizer_class": "TikTokenTokenizer", "auto_map": {"AutoTokenizer": ["tokenization_kimi.TikTokenTokenizer"]}}
MODELOPT_FP8 = {"quant_method": "modelopt", "quant_algo": "FP8"}
LLAMA = {"model_type": "llama", "hidden_size": 64, "intermediate_size": 64, "num_hidden_layers": 1, "vocab_size": 320}
LLAMA |= {"num_attention_heads": 2, "rms_norm_eps": 1e-6, "max_position_embeddings": 65536}
PLAIN_TEMPLATE = "{% for message in messages %}{{ message.role }}: {{ message.content }}\n{% endfor %}"


@pytest.fixture(scope="module")
def server():
    with Hub() as it:
        yield it


@pytest.fixture
def hub(server, model, tmp_path, monkeypatch):
    """Serves the scripted model to this process, which also answers the probes itself."""
    endpoint = server.env["HF_ENDPOINT"]
    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "hub"))
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
    monkeypatch.setattr(constants, "ENDPOINT", endpoint)
    monkeypatch.setattr(constants, "HUGGINGFACE_CO_URL_TEMPLATE", endpoint + "/{repo_id}/resolve/{revision}/{filename}")
    for module in (probe, model_checks):
        monkeypatch.setattr(module, "inspect", inspect_here)
    server.add_folder(NAME, model)
    return server


def inspect_here(what, chosen, config):
    subject = Path(chosen.model) if what == "format" else chosen
    return json.loads(json.dumps(getattr(probes, f"of_{what}")(subject)))


def change(hub, files):
    """Replace files of the model. None removes one, and a number leaves only its size."""
    repo = hub.models[NAME]
    for name, content in files.items():
        repo.files.pop(name, None)
        repo.sizes.pop(name, None)
        if isinstance(content, int):
            repo.sizes[name] = content
        elif content is not None:
            repo.files[name] = (content if isinstance(content, str) else json.dumps(content)).encode()
            repo.sizes[name] = len(repo.files[name])


def findings(chosen=CHOSEN):
    return {each.check: each for each in model_checks.examine(chosen, None, None, restore=False)}


def pull_problems():
    return before_download.problems_before_pull(NAME, Settings(), None)


@pytest.mark.parametrize(
    ("files", "reason"),
    [
        ({"config.json": {"model_type": "novel"}}, "architecture 'novel'"),
        ({"config.json": {"model_type": "llama", "model_file": "model.py"}}, "own code"),
        ({"config.json": {"model_type": "llama", "num_hidden_layers": "many"}}, "cannot be built"),
        ({"config.json": published_configs.config("DeepSeek-V4.1") | {"engram_layer_ids": [1]}}, "engram"),
        (
            {"tokenizer.json": None, "tiktoken.model": "AA== 0", "tokenizer_config.json": KIMI},
            "tokenizer needs the repo",
        ),
        ({"tokenizer.json": None}, "tokenizer cannot be read"),
        ({"tokenizer.json": None, "tokenizer_config.json": None}, "no tokenizer.json"),
        ({"config.json": {"hidden_size": 64}}, "names no `model_type`"),
        ({"config.json": LLAMA | {"quantization_config": MODELOPT_FP8}}, "quant_algo: FP8"),
        ({"config.json": LLAMA, "hf_quant_config.json": MODELOPT_FP8}, "quant_algo: FP8"),
    ],
)
def test_a_model_that_cannot_load_fails_with_the_reason(hub, files, reason):
    change(hub, files)
    finding = findings()["model"]
    assert finding.status == "fail"
    assert finding.detail.startswith(f"{NAME} cannot be loaded") and reason in finding.detail
    with pytest.raises(UserError, match=f"{reason}.*--force"):
        pull_problems()


def test_a_model_that_needs_the_extra_gets_one_line_with_the_command(hub, monkeypatch):
    folder_of = libraries._package_folder
    monkeypatch.setattr(libraries, "_package_folder", lambda name: None if name == "mlx_vlm" else folder_of(name))
    change(hub, {"config.json": published_configs.config("Qwen3.8-Flash-Next")})
    (line,) = findings()["model"].detail.splitlines()
    assert "qmlxd[vlm]" in line and "pip install" in line


def test_a_tokenizer_with_its_own_code_and_a_standard_file_loads(hub):
    change(hub, {"tokenizer_config.json": KIMI})
    assert pull_problems() == []


@pytest.mark.parametrize(
    ("template", "said"),
    [
        (None, "cannot call tools: it has no chat template"),
        (PLAIN_TEMPLATE, "cannot call tools: its chat template shows no call format"),
        (PLAIN_TEMPLATE + "{{ tools }}<longcat_tool_call>", "calls tools, in the mlx_lm format"),
        (PLAIN_TEMPLATE + "<longcat_tool_call>", "cannot call tools: its chat template does not show the tools"),
        ("{{ tools }}<longcat_tool_call>{% if %}", "cannot call tools: the model's chat template refused"),
    ],
)
def test_a_model_that_cannot_call_tools_is_a_warning(hub, template, said):
    tokenizer = json.loads(hub.models[NAME].files["tokenizer.json"])
    tokenizer["added_tokens"] = [token for token in tokenizer["added_tokens"] if "tool" not in token["content"]]
    change(hub, {"chat_template.jinja": template, "tokenizer.json": tokenizer})
    tools = findings()["tools"]
    assert said in tools.detail
    assert tools.status == ("warn" if "cannot" in said else "ok")
    assert pull_problems() == ([tools.detail] if "cannot" in said else [])


@pytest.mark.parametrize("family", parrots.FAMILIES)
def test_each_familys_format_is_the_daemons(family):
    finding = tool_calls.of_probe(NAME, probes.of_format(parrots.tokenizer_folder(family)))
    assert finding.status == "ok"
    assert f"in the {parrots.bundle(family).output_format.name} format" in finding.detail


@pytest.mark.parametrize(
    ("name", "table_gib", "memory_gib", "context"),
    [("GLM-4.7-Flash", 0, 27, "141,312"), ("Qwen3.8-Flash-Next", 30, 96, "262,144")],
)
def test_the_estimate_for_a_published_model_on_a_mac(hub, monkeypatch, name, table_gib, memory_gib, context):
    if name in published_configs.NEED_MLX_VLM:
        pytest.importorskip("mlx_vlm")
    monkeypatch.setattr(device, "working_set", lambda: memory_gib * GiB)
    file_bytes = published_configs.weight_bytes(name) + table_gib * GiB
    change(hub, {"config.json": published_configs.config(name), "model.safetensors": file_bytes})
    with published_configs.sized_for_metal():
        finding = findings()["model"]
    assert finding.status == "ok"
    assert f"at {context} tokens" in finding.detail


def test_a_config_is_read_as_the_real_load_reads_it(hub):
    limit = {"max_position_embeddings": 65536, "time_step_limit": [0.0, {"__float__": "Infinity"}]}
    change(hub, {"config.json": family_models.config_of("nemotron_h", 320) | limit})
    assert findings()["model"].status == "ok"


def test_quantised_experts_are_sized_though_their_model_evaluates_as_it_is_traced(hub):
    vlm_models = pytest.importorskip("tools.synthetic.vlm_models")
    config = vlm_models.QWEN4 | vlm_models.EXPERTS | published_configs.QUANTISED | {"full_attention_interval": 2}
    change(hub, {"config.json": config | {"model_type": "qwen3_5_moe_text"}})
    assert findings()["model"].status == "ok"


def test_a_model_that_only_an_imitation_of_its_loader_fails_on_is_not_known(hub):
    pytest.importorskip("mlx_vlm")
    change(hub, {"config.json": {"model_type": "qwen4_exp", "text_config": {}}})
    found = findings()
    assert (found["model"].status, found["tools"].status) == ("warn", "ok")
    assert "is not known" in found["model"].detail
    assert pull_problems() == [found["model"].detail]


def test_a_window_that_the_daemon_would_refuse_fails_doctor_and_does_not_stop_pull(hub):
    vlm_models = pytest.importorskip("tools.synthetic.vlm_models")
    text_config = vlm_models.FAMILIES["qwen4_exp"] | {"model_type": "qwen4_exp_text"}
    change(hub, {"config.json": {"model_type": "qwen4_exp", "text_config": text_config}})
    chosen = Settings(model=NAME, attention_window=4096)
    finding = findings(chosen)["model"]
    assert finding.status == "fail" and "unset attention_window" in finding.detail
    assert before_download.problems_before_pull(NAME, chosen, None) == [finding.detail]


@pytest.mark.parametrize("ending", ["kill -9 $$", "echo Traceback >&2; exit 1", "echo qmlxd: bad >&2; exit 1", "true"])
def test_a_check_that_fails_is_said_and_blocks_nothing(hub, tmp_path, monkeypatch, ending):
    script(tmp_path / "python", ending)
    monkeypatch.setattr(probe, "inspect", INSPECT)
    monkeypatch.setattr(sys, "executable", str(tmp_path / "python"))
    finding = findings()["model"]
    assert finding.status == "warn" and "is not known" in finding.detail
    assert pull_problems() == [finding.detail]


def test_a_check_imports_nothing_from_the_current_folder(tmp_path, monkeypatch):
    (tmp_path / "json.py").write_text("raise SystemExit('imported')")
    monkeypatch.chdir(tmp_path)
    with pytest.raises(UserError, match="invalid choice"):  # qmlxd's own words, before it imports MLX
        probe.inspect("nothing", CHOSEN, None)


def test_pull_fetches_the_file_of_an_ngram_table_or_fails(hub):
    table = "table.bin"
    config = {"text_config": {"ple_storage": {"manifest": "ple-store.json"}}}
    change(hub, {"config.json": config, "ple-store.json": {"data_file": table}, table: "rows", "ple-q4.rows": "usual"})
    assert (locate(NAME) / "ple-q4.rows").read_text() == "usual"  # as the daemon downloads
    folder = Download().pull(NAME)
    assert (folder / table).read_text() == "rows"
    (folder / "ple-store.json").write_text(json.dumps({"data_file": "other.rows"}))
    with pytest.raises(UserError, match=r"not whole.*other\.rows"):
        Download().pull(NAME)


@pytest.mark.parametrize(
    "files", [{"config.json": {"model_type": "qwen3_5_mtp"}}, {"config.json": {}, "tokenizer.json": None}]
)
def test_a_prediction_head_is_pulled_unjudged(hub, files):
    change(hub, files)
    assert pull_problems() == []


def test_a_folder_on_disk_is_judged_too(hub, model, tmp_path):
    folder = shutil.copytree(model, tmp_path / "kimi", ignore=shutil.ignore_patterns("tokenizer.json"))
    (folder / "tokenizer_config.json").write_text(json.dumps(KIMI))
    (finding,) = model_checks.examine(Settings(model=str(folder)), None, None, restore=False)
    assert finding.status == "fail" and "tokenizer needs the repository's own code" in finding.detail
    assert before_download.problems_before_pull(str(folder), Settings(), None) == [finding.detail]


def test_pull_stops_before_the_weights_unless_forced_and_imports_no_model_library(hub, tmp_path):
    change(hub, {"config.json": {"model_type": "novel"}})
    account = Account(tmp_path)
    account.env |= hub.env
    refused = account.run(sys.executable, "-X", "importtime", BIN / "qmlxctl", "pull", NAME)
    imports = [line for line in refused.stderr.splitlines() if line.startswith("import time:")]
    said = [line for line in refused.stderr.splitlines() if line not in imports][-1]
    assert refused.returncode == 1 and "architecture 'novel'" in said
    packages = {line.rpartition("|")[2].strip().partition(".")[0] for line in imports}
    assert "huggingface_hub" in packages
    assert not packages & {"mlx", "mlx_lm", "mlx_vlm", "transformers"}
    assert not list(account.home.rglob("*.safetensors"))
    assert account.ctl("pull", NAME, "--force").returncode == 0
    assert list(account.home.rglob("*.safetensors"))
