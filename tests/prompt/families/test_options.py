"""Each family's thinking options and sampling defaults."""

import json
import shutil

import pytest

from qmlxd.api.anthropic.messages import Messages
from qmlxd.api.openai.chat import Chat
from qmlxd.api.openai.responses.adapter import Responses
from qmlxd.core.request import Sampling
from qmlxd.engine.loading.tokenizer import load_tokenizer_bundle
from tests.prompt.families.cases import EDIT, Case, assistant, call, each_case, tool
from tests.support import DATA, system, user
from tests.support.replies import parrots

GO = [user("Go")]
AFTER_A_RESULT = [*GO, assistant("", "", call("a")), tool("a", "Done.")]
SWITCHED = ("qwen3", "gemma4", "glm4.6", "glm4.7", "glm5.2", "nemotron3", "deepseek3.2", "deepseek4")
WAYS_ON = [
    {"reasoning_effort": "medium"},
    {"chat_template_kwargs": {"enable_thinking": True}, "reasoning_effort": "none"},
    {"adapter": Messages, "thinking": {"type": "enabled", "budget_tokens": 1024}},
    {"adapter": Responses, "reasoning": {"effort": "low"}},
]
WAYS_OFF = [
    {"reasoning_effort": "none"},
    {"chat_template_kwargs": {"enable_thinking": False}, "reasoning_effort": "high"},
    {"adapter": Messages},
    {"adapter": Responses, "reasoning": {"effort": "none"}},
]


def can_think(prompt):
    return prompt.in_reasoning or prompt.may_think


@each_case(*SWITCHED)
def test_every_api_turns_thinking_on_and_off(case):
    for way in WAYS_ON:
        assert can_think(case.prompt(GO, **way)), way
    assert can_think(case.prompt(AFTER_A_RESULT, enable_thinking=True))
    for way in WAYS_OFF:
        assert not can_think(case.prompt(GO, **way)), way


@each_case("gpt-oss", "minimax-m2", "ministral-reasoning")
def test_where_a_template_has_no_switch_the_reply_is_told_not_to_think(case):
    assert not any(case.prompt(GO, **way).thinking_off for way in WAYS_ON)
    assert all(case.prompt(GO, **way).thinking_off for way in WAYS_OFF)
    assert can_think(case.prompt(AFTER_A_RESULT, tools=[EDIT]))


@each_case("deepseek3.2", "deepseek4")
@pytest.mark.parametrize(("name", "on", "off"), [("thinking", True, False), ("thinking_mode", "thinking", "chat")])
def test_deepseeks_own_variables_override_the_apis_default(case, name, on, off):
    prompt = case.prompt(GO, adapter=Messages, chat_template_kwargs={name: on, "unknown": 1})
    assert prompt.in_reasoning and not prompt.thinking_off
    assert not can_think(case.prompt(GO, reasoning_effort="high", chat_template_kwargs={name: off}))


@each_case("gpt-oss", "glm5.2", "deepseek4")
def test_an_effort_becomes_the_familys_nearest(case):
    written = {
        "gpt-oss": {"minimal": "Reasoning: low", "medium": "Reasoning: medium", "max": "Reasoning: high"},
        "glm5.2": {"low": "Effort: High", "high": "Effort: High", "max": "Effort: Max"},
        "deepseek4": {"low": "sentence\uff5c><\uff5cUser", "high": "Absolute maximum", "max": "Beyond maximum"},
    }
    for effort, words in written[case.family].items():
        assert words in case.text(GO, reasoning_effort=effort)
        assert words in case.text(GO, chat_template_kwargs={"reasoning_effort": effort})
        assert words in case.text(GO, adapter=Responses, reasoning={"effort": effort})
        assert words in case.text(GO, adapter=Messages, thinking={"type": "adaptive"}, output_config={"effort": effort})


def test_an_effort_that_alone_has_a_name_is_reached():
    """As in DeepSeek V4.1's template."""
    case = Case(
        "glm5.2", "small", ('("high" if reasoning_effort == "high" else "max")', '(reasoning_effort == "max") | string')
    )
    assert ["Effort: True" in case.text(GO, reasoning_effort=effort) for effort in ("high", "max")] == [False, True]


def test_thinking_is_turned_on_by_an_effort_where_there_is_no_other_switch():
    """As in Mistral Medium 3.5's template."""
    settings = "{{- raise_exception('no') if reasoning_effort | default('none') not in ['none', 'high'] else '' -}}"
    settings += "{{- '[' + reasoning_effort | default('none') + ']' -}}"
    case = Case("ministral-reasoning", "small", ("{%- set next = ", settings + "{%- set next = "))
    assert "[high]" in case.text(GO, adapter=Messages, thinking={"type": "adaptive"})
    assert "[none]" in case.text(GO, adapter=Messages)


def test_ministral_is_asked_to_think_after_a_clients_system_text():
    """Its model card says to append the default system prompt to one's own."""
    cases = [Case("ministral-reasoning", "small", ("Think first.", "Use [THINK]."))]
    for case in cases + [Case("ministral-reasoning", "vendor")] * bool(DATA):
        instruction = case.text(GO).partition("[SYSTEM_PROMPT]")[2].partition("[/SYSTEM_PROMPT]")[0]
        messages = [system("Rules."), *GO, assistant("Gone."), *GO]
        assert "[THINK]" in instruction
        for way in WAYS_ON:
            assert f"Rules.\n\n{instruction}[/SYSTEM_PROMPT]" in case.text(messages, **way)
            assert case.text(GO, **way).count(instruction) == 1
        assert not any(instruction in case.text(messages, **way) for way in [{}, *WAYS_OFF])
        prompts = [case.prompt(messages, enable_thinking=on) for on in (True, False)]
        styles = [prompt.source.bound_template.fingerprint(has_system=True) for prompt in prompts]
        assert styles[0].style != styles[1].style


@pytest.mark.parametrize("name", ["thinking_budget", "reasoning_budget"])
def test_a_budget_is_read_from_the_templates_variables(name):
    def budget(value):
        body = {"messages": GO, "thinking_budget": 9, "chat_template_kwargs": {name: value}}
        return Chat(body, "test").request.thinking.budget

    assert [budget(5), budget(-1), budget(None), budget("many")] == [5, None, 9, 9]


def recommended(temperature, top_p=1.0, top_k=0, **others):
    return Sampling(temperature, top_p, top_k, **others)


@each_case()
def test_sampling_defaults_are_the_familys(case):
    cards = {
        "qwen3": recommended(0.6, 0.95, 20),
        "gpt-oss": recommended(1.0),
        "gemma4": recommended(1.0, 0.95, 64),
        "minimax-m2": recommended(1.0, 0.95, 40),
        "nemotron3": recommended(0.6, 0.95),
        "deepseek3.2": recommended(1.0, 0.95),
        "deepseek4": recommended(1.0),
        "devstral": recommended(0.15),
        "ministral-reasoning": recommended(0.7, 0.95),
        "lfm2.5": recommended(0.1, top_k=50, repetition_penalty=1.05),
    }
    cards |= dict.fromkeys(["glm4.6", "glm4.7", "glm5.2"], recommended(1.0, 0.95))
    assert case.bundle().defaults == cards[case.family]


def test_a_models_own_sampling_comes_first_and_an_unknown_familys_is_neutral(tmp_path):
    folder = shutil.copytree(parrots.tokenizer_folder("gemma4"), tmp_path / "model")
    (folder / "generation_config.json").write_text(json.dumps({"temperature": 0.3, "top_k": 0, "top_p": None}))
    assert load_tokenizer_bundle(folder).defaults == recommended(0.3, 0.95)
    plain = "{% for message in messages %}{{ message.content }}{% endfor %}"
    assert parrots.bundle("qwen3", plain).defaults == recommended(1.0)
