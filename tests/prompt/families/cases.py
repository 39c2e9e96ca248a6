"""The chat templates that the family tests run on, and small conversations for them.

There are the vendors' own, when QMLXD_TEST_DATA has them; small ones of ours with the same habits; and mlx-lm's
Python template for DeepSeek.
"""

import json
import shutil
import tempfile
from functools import cache
from pathlib import Path
from typing import NamedTuple

import pytest

from qmlxd.api.anthropic.messages import Messages
from qmlxd.api.openai.chat import Chat
from qmlxd.api.openai.responses.adapter import Responses
from qmlxd.engine.loading.tokenizer import load_tokenizer_bundle
from qmlxd.prompt.renderer import PromptRenderer
from qmlxd.prompt.template import Template
from qmlxd.prompt.tokenizer import Tokenizer
from qmlxd.settings.settings import Settings
from tests.support import DATA
from tests.support.replies import parrots

_OURS = Path(__file__).with_name("templates")
_ROOT = tempfile.TemporaryDirectory(prefix="templates-")
ADAPTERS = {"/v1/chat/completions": Chat, "/v1/messages": Messages, "/v1/responses": Responses}
# What stands before a call's arguments, once for each call.
CALL_OPENINGS = {
    "qwen3": '<tool_call>\n{"name": "NAME"',
    "gpt-oss": "to=functions.NAME<|channel|>commentary",
    "gemma4": "<|tool_call>call:NAME{",
    "glm4.6": "<tool_call>NAME",
    "glm4.7": "<tool_call>NAME",
    "glm5.2": "<tool_call>NAME",
    "minimax-m2": '<invoke name="NAME">',
    "nemotron3": "<function=NAME>",
    "deepseek3.2": '<\uff5cDSML\uff5cinvoke name="NAME">',
    "deepseek4": '<\uff5cDSML\uff5cinvoke name="NAME">',
    "devstral": "[TOOL_CALLS]NAME[ARGS]",
    "ministral-reasoning": "[TOOL_CALLS]NAME[ARGS]",
    "lfm2.5": "NAME(",
}


class Case(NamedTuple):
    family: str
    origin: str  # vendor, small or python
    change: tuple[str, str] = ("", "")  # makes a variant of a small one

    def source(self):
        if self.origin != "small":
            return parrots.template_of(self.family)
        source = (_OURS / f"{self.family}.jinja").read_text()
        assert self.change[0] in source
        return source.replace(*self.change)

    def num_calls(self, text, name="edit"):
        return text.count(CALL_OPENINGS[self.family].replace("NAME", name))

    def model_folder(self, replies=None):
        return self._with_its_template(parrots.model_folder(self.family, replies, self.source()))

    @cache  # noqa: B019
    def bundle(self):
        return load_tokenizer_bundle(self._with_its_template(parrots.tokenizer_folder(self.family, self.source())))

    @cache  # noqa: B019
    def renderer(self, **settings):
        text = self.bundle()
        template = Template(text.render, str(text.tokenizer.chat_template), text.output_format)
        return PromptRenderer(
            Tokenizer(text.tokenizer, text.output_format), template, text.output_format, Settings(**settings)
        )

    def prompt(self, messages, adapter=Chat, settings=None, **fields):
        request = adapter({"input" if adapter is Responses else "messages": messages, **fields}, "test").request
        return self.renderer(**settings or {}).build(request, 1_000_000)

    def text(self, messages, **fields):
        return self.renderer().tokenizer.decode(self.prompt(messages, **fields).tokens)

    def _with_its_template(self, folder):
        if self.origin != "python":
            return folder
        copy = shutil.copytree(folder, Path(tempfile.mkdtemp(dir=_ROOT.name)) / "model")
        config = json.loads((copy / "tokenizer_config.json").read_text()) | {"chat_template_type": "deepseek_v32"}
        (copy / "tokenizer_config.json").write_text(json.dumps(config))
        (copy / "chat_template.jinja").unlink()
        return copy


ALL = [
    *(Case(family, "vendor") for family in parrots.FAMILIES),
    *(Case(path.stem, "small") for path in sorted(_OURS.glob("*.jinja"))),
    Case("deepseek3.2", "python"),
]


def each_case(*families, origins=("vendor", "small", "python")):
    """Run a test on the templates of these families, or of all."""
    no_data = pytest.mark.skipif(not DATA, reason="QMLXD_TEST_DATA does not name a folder with templates/")
    chosen = [case for case in ALL if case.family in (families or parrots.FAMILIES) and case.origin in origins]
    params = [pytest.param(case, id="-".join(case[:2]), marks=[no_data] * (case.origin == "vendor")) for case in chosen]
    return pytest.mark.parametrize("case", params)


def function(name, description="", /, **properties):
    parameters = {"type": "object", "properties": properties}
    return {"type": "function", "function": {"name": name, "description": description, "parameters": parameters}}


def call(id, name="edit", **arguments):
    return {"id": id, "type": "function", "function": {"name": name, "arguments": json.dumps(arguments)}}


def assistant(text="", reasoning="", *calls):
    return {"role": "assistant", "content": text, "reasoning_content": reasoning, "tool_calls": list(calls)}


def tool(id, text):
    return {"role": "tool", "tool_call_id": id, "content": text}


EDIT = function("edit", "Edit a file.", path={"type": "string"}, old={"type": "string"}, line={"type": "integer"})
