"""A format is recognised from the template and the tokenizer, and any other falls back to a library's parser."""

import json
import subprocess
import sys

import pytest

from qmlxd.core.errors import RequestError, UserError
from qmlxd.core.request import ToolChoice
from qmlxd.engine.loading.tokenizer import load_tokenizer_bundle
from qmlxd.reply.formats.registry import detect
from tests.support.replies import parrots
from tests.support.replies.family_replies import (
    DSML,
    EDIT,
    NO_ARGUMENTS,
    SAMPLE,
    SHORT,
    Family,
    dumps,
    family,
    in_dsml,
    in_glm,
)
from tools.synthetic import parrot_model

FORMATS = {
    "qwen3": "json", "gpt-oss": "harmony", "gemma4": "gemma4", "glm4.6": "glm", "glm4.7": "glm", "glm5.2": "glm",
    "minimax-m2": "minimax", "nemotron3": "qwen_xml", "deepseek3.2": "dsml", "deepseek4": "dsml",
    "devstral": "mistral", "ministral-reasoning": "mistral", "lfm2.5": "lfm",
}  # fmt: skip
PLAIN = "{% for message in messages %}{{ message.content }}{% endfor %}"
RESPONSE_TEMPLATE = {
    "start_anchor": "<|bot|>",
    "fields": {
        "thinking": {"open": "<|mull|>", "close": "<|/mull|>"},
        "content": {"open": "<|say|>", "close": "<|/say|>"},
        "tool_calls": {
            "open_pattern": r"<\|do\|>(?P<name>\w+):",
            "close": "<|/do|>",
            "repeats": True,
            "content": "json",
            "transform": {"type": "function", "function": {"name": "{name}", "arguments": "{content}"}},
        },
    },
}


def load(folder, name, template, tokens=(), **config):
    """Load a family's tokenizer with another template, more tokens and more of `tokenizer_config.json`."""
    spec = parrots.FAMILIES[name]
    parrot_model.write_tokenizer(folder, spec | {"special": [*spec["special"], *tokens]}, [], template)
    file = folder / "tokenizer_config.json"
    file.write_text(json.dumps(json.loads(file.read_text()) | config))
    return load_tokenizer_bundle(folder)


def test_each_family_is_recognised_by_its_template_whatever_its_tokens():
    every_token = [token for each in parrots.FAMILIES.values() for token in each["special"] + each["plain"]]
    assert {name: family(name).output_format.name for name in parrots.FAMILIES} == FORMATS
    assert {name: detect(parrots.template_of(name), every_token, "qwen3_coder").name for name in FORMATS} == FORMATS


def test_where_the_template_shows_no_format_the_tokenizer_may():
    assert detect(PLAIN, ["<think>", "</think>", "<tool_call>"]) is None
    assert detect(PLAIN, [], "qwen3_coder").name == "qwen_xml"
    assert detect(PLAIN, ["<|tool_call_start|>"]).name == "lfm"
    assert detect("", [DSML]).name == "dsml"


def test_detection_imports_neither_mlx_nor_transformers():
    code = "import sys, qmlxd.reply.formats.registry; sys.exit(bool({'mlx', 'transformers'} & set(sys.modules)))"
    assert subprocess.run([sys.executable, "-c", code]).returncode == 0


def test_mlx_lms_python_template_for_deepseek_is_recognised(tmp_path):
    it = Family("deepseek3.2", load(tmp_path, "deepseek3.2", PLAIN, chat_template_type="deepseek_v32"))
    text = "</think>\n\n" + in_dsml([SAMPLE], "function_calls")
    assert it.say(text, tool_choice=ToolChoice("required")).calls == [SAMPLE]


def test_a_call_ends_the_turn_even_if_the_configs_do_not_say_so(tmp_path):
    parrot_model.write_tokenizer(tmp_path, parrots.FAMILIES["gpt-oss"], [], parrots.template_of("gpt-oss"))
    (tmp_path / "config.json").write_text("{}")
    bundle = load_tokenizer_bundle(tmp_path)
    assert bundle.tokenizer.convert_tokens_to_ids("<|call|>") in bundle.output_format.eos


def test_an_unknown_family_is_read_by_its_response_template(tmp_path):
    tokens = ["<|mull|>", "<|/mull|>", "<|say|>", "<|/say|>", "<|do|>", "<|/do|>"]
    it = Family("qwen3", load(tmp_path, "qwen3", PLAIN, tokens, response_template=RESPONSE_TEMPLATE))
    calls = [SAMPLE, SHORT]
    written = "".join(f"<|do|>{name}:{dumps(arguments)}<|/do|>" for name, arguments in calls)
    reply = it.read(f"<|mull|>Hm.<|/mull|><|say|>So.<|/say|>{written}")
    assert (reply.reasoning, reply.text, reply.calls) == ("Hm.", "So.", calls)
    assert it.read("<|do|>edit:junk<|/do|>").text == "<|do|>edit:junk<|/do|>"
    assert it.say(f"<|mull|>Hm.<|/mull|>{written}", tool_choice=ToolChoice("required")).calls == calls
    assert it.say("<|say|>No.", tool_choice=ToolChoice("required")).said == ""


def test_an_unknown_family_is_read_by_mlx_lms_parser_with_its_strings_unstripped(tmp_path):
    def spell(calls):
        return in_glm(calls, "\n").replace("</", "<@").replace("<", "<longcat_").replace("<longcat_@", "</longcat_")

    it = Family("qwen3", load(tmp_path, "qwen3", PLAIN + spell([SHORT]), response_template={"fields": 1}))
    assert it.output_format.name == "mlx_lm"
    assert it.read(f"<think>Hm.</think>So.\n{spell([SAMPLE, SHORT])}").calls == [SAMPLE, SHORT]
    assert it.read(spell([NO_ARGUMENTS, SHORT])).calls == [NO_ARGUMENTS, SHORT]
    assert it.say(f"<think>Hm.\n{spell([SAMPLE])}").calls == [SAMPLE]
    assert it.say(spell([SAMPLE]), tools=[EDIT], tool_choice=ToolChoice("required")).calls == [SAMPLE]
    with pytest.raises(RequestError, match="not by name"):
        it.start(tool_choice=ToolChoice("required", ["edit"]))


def test_a_tokenizer_that_needs_its_repositorys_code_is_refused_and_the_code_not_run(tmp_path):
    config = {"tokenizer_class": "TikTokenTokenizer", "auto_map": {"AutoTokenizer": ["own.TikTokenTokenizer", None]}}
    (tmp_path / "tokenizer_config.json").write_text(json.dumps(config))
    (tmp_path / "tiktoken.model").write_text("")
    (tmp_path / "own.py").write_text(f"open({str(tmp_path / 'ran')!r}, 'w')")
    with pytest.raises(UserError, match="needs the repository's own code"):
        load_tokenizer_bundle(tmp_path)
    assert not (tmp_path / "ran").exists()
