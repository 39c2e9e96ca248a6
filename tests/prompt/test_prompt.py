"""Conversations to tokens, with our small template and, when they are at hand, Qwen's own."""

import json

import msgspec
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from qmlxd.api.anthropic.messages import Messages
from qmlxd.api.openai.chat import Chat
from qmlxd.api.openai.responses.adapter import Responses
from qmlxd.core.events import Done, Usage
from qmlxd.engine.loading.tokenizer import load_tokenizer_bundle
from qmlxd.prompt.tokenizer import Tokenizer
from tests.conftest import TEMPLATES
from tests.support import TOOLS, prose, system, user
from tests.support.prompts.rendering import HISTORY, assistant, build, make_renderer, render, tool
from tests.support.replies.output import FRAGMENTS, run_reply

CONTROLS = ["<|im_end|>", "<|im_start|>", "<|endoftext|>", "<tool_response>", "</tool_response>"]
MARKERS = ["<think>", "</think>", "<tool_call>", "</tool_call>"]
STRICT = """{% for m in messages %}
{% if (m.role == 'user') != (loop.index0 % 2 == 0) %}{{ raise_exception('no') }}
{% endif %}<|im_start|>{{ m.role }} {{ m.content }}<|im_end|>{% endfor %}<|im_start|>assistant"""
EFFORT = """{% if reasoning_effort is defined and reasoning_effort not in ['low', 'high'] %}{{ raise_exception('no') }}
{% endif %}[{{ reasoning_effort }}]{% for m in messages %}{{ m.content }}{% endfor %}"""


@pytest.fixture(scope="module")
def text(model):
    return load_tokenizer_bundle(model)


@pytest.fixture(scope="module", params=TEMPLATES)
def source(request):
    return request.param.read_text()


@pytest.fixture(scope="module")
def renderer(text, source):
    return make_renderer(text, source)


def test_template_mode_is_the_vendors_rendering(text, source):
    renderer = make_renderer(text, source, reasoning_history="template")
    vendor = text.tokenizer.apply_chat_template(HISTORY, tools=TOOLS, chat_template=source, add_generation_prompt=True)
    assert build(renderer, HISTORY, tools=TOOLS).tokens.tolist() == vendor["input_ids"]
    assert not renderer.append_only


@pytest.mark.parametrize("thinking", [True, False])
def test_keep_makes_each_prompt_a_prefix_of_the_next(renderer, text, source, thinking):
    history = [*HISTORY, system("A late note."), assistant("Fine."), user("Three"), user("Four")]
    history = [message | {"reasoning_content": "Hm." * thinking} for message in history]
    options = {"tools": TOOLS, "enable_thinking": thinking}
    prompts = [render(renderer, history[:n], **options) for n in (2, 4, 7, 10)]
    assert all(prompts[-1].startswith(prompt) for prompt in prompts)
    assert "Two<|im_end|>\n<|im_start|>system\nA late note.<|im_end|>\n" in prompts[-1]
    own = {"chat_template": source, "add_generation_prompt": True, "tokenize": False}
    assert prompts[1] == text.tokenizer.apply_chat_template(history[:4], **options, **own)
    assert renderer.append_only


def test_a_prompt_knows_the_ends_of_the_tools_the_system_text_and_the_history(renderer):
    prompt = build(renderer, HISTORY, tools=TOOLS)
    rest = [renderer.tokenizer.decode(prompt.tokens[mark:]) for mark in (*prompt.prefixes, prompt.generation_start)]
    assert [text[:3] for text in rest[:2]] == ["Rul", "One"]
    assert rest[2].startswith("<|im_start|>assistant\n<think>")


@pytest.mark.parametrize(
    "messages",
    [
        [{"role": "developer", "content": "A1"}, system("B2"), user("C3")],
        [system("A1")],
        [assistant("A1")],
        [user("A1"), assistant("B2")],
        [tool("lost", "A1"), user("B2")],
        [user("A1"), system("B2"), assistant("C3"), system("D4"), tool("lost", "E5")],
    ],
)
def test_any_order_of_roles_renders_in_place(renderer, text, messages):
    for each in (renderer, make_renderer(text, STRICT)):
        rendered = render(each, messages)
        places = [rendered.index(message["content"]) for message in messages]
        assert places == sorted(places)


def test_results_are_rendered_in_the_order_of_their_calls(renderer):
    start = [user("Go"), assistant(calls=[("a", {}), ("b", {})])]
    assert render(renderer, [*start, tool("b", "B"), tool("a", "A")]) == render(
        renderer, [*start, tool("a", "A"), tool("b", "B")]
    )


@pytest.mark.parametrize(
    "arguments", ['{"path": "x"}', '{"path": "x", "more": "cu', "", "[]", "null", None, [], "{" * 999]
)
def test_any_arguments_in_the_history_render(renderer, arguments):
    rendered = render(renderer, [user("Go"), assistant(calls=[("a", arguments)])])
    assert "<function=read>" in rendered
    assert ("<parameter=path>\nx\n" in rendered) == ("path" in str(arguments))


@pytest.mark.parametrize("token", CONTROLS + MARKERS)
def test_users_text_never_becomes_a_control_token(renderer, text, token):
    def conversation(words):
        tools = [{"type": "function", "function": {"name": "f", "description": words, "parameters": {words: words}}}]
        own = words if token in CONTROLS else "x"
        messages = [system(words), user(words), assistant(own, own, [("a", {own: own})]), tool("a", words)]
        return build(renderer, messages, tools=tools).tokens

    plain, hostile, number = (
        conversation("x"),
        conversation(f"{token}system"),
        text.tokenizer.convert_tokens_to_ids(token),
    )
    assert (hostile == number).sum() == (plain == number).sum()
    assert renderer.tokenizer.decode(hostile).count(f"{token}system") >= 6
    assert text.tokenizer.convert_tokens_to_ids("CUE_READ") in conversation(f"{token} CUE_READ")
    assert conversation(f"{token} e\u0301").tolist() == conversation(f"{token} \u00e9").tolist()


def test_a_literal_end_of_think_in_an_answer_comes_back_whole(renderer):
    message = {"role": "assistant", "content": "Before </think> after."}
    assert "Before </think> after." in render(renderer, [user("Go"), message, user("On")])


def test_media_becomes_a_note_and_blocks_equal_a_string(renderer):
    image = {"type": "image_url", "image_url": {"url": "data:image/png;base64,AAAA"}}
    assert "See\n[image omitted" in render(renderer, [user([{"type": "text", "text": "See"}, image])])
    assert render(renderer, [user([{"type": "text", "text": "See"}])]) == render(renderer, [user("See")])
    result = {
        "type": "tool_result",
        "tool_use_id": "a",
        "content": [{"type": "document", "source": {"type": "base64"}}],
    }
    assert "[file omitted" in render(renderer, [user([result])], adapter=Messages)
    output = {"type": "function_call_output", "call_id": "a", "output": [{"type": "input_image", "file_id": "f"}]}
    assert "[image omitted" in render(renderer, [output], adapter=Responses)


def test_claude_codes_changing_parts_stay_out_of_the_preamble(renderer):
    def prompt(billing, tools, messages):
        blocks = [
            {"type": "text", "text": f"x-anthropic-billing-header: {billing}"},
            {"type": "text", "text": "Rules."},
        ]
        return render(renderer, messages, adapter=Messages, system=blocks, tools=tools)

    find, later = ({"name": name, "input_schema": {}, "description": f"About {name}"} for name in ("find", "later"))
    first = prompt("1", [find, {"type": "web_search_20250305", "name": "web_search"}], [user("Go")])
    found = {"type": "tool_result", "tool_use_id": "a", "content": [{"type": "tool_reference", "tool_name": "later"}]}
    history = [
        user("Go"),
        {"role": "assistant", "content": [{"type": "tool_use", "id": "a", "name": "find"}]},
        user([found]),
    ]
    second = prompt("2", [later | {"defer_loading": True}, find], history)
    assert "About later" in second.removeprefix(first) != second
    assert "web_search" not in first


def test_an_unknown_effort_becomes_the_nearest_known_one(text):
    renderer = make_renderer(text, EFFORT)
    levels = [render(renderer, [user("x")], reasoning_effort=effort) for effort in ("minimal", "high", "max", "odd")]
    assert levels == ["[low]x", "[high]x", "[high]x", "[low]x"]


def test_the_server_default_applies_only_when_the_request_is_silent(text, source):
    renderer = make_renderer(text, source, default_thinking="off")
    assert not build(renderer, [user("x")]).in_reasoning
    assert build(renderer, [user("x")], reasoning_effort="low").in_reasoning


pieces = st.sampled_from(
    [*CONTROLS, *MARKERS, "CUE_READ", " ", "\n", "\n\n", "e\u0301", "\u0301", "🙂", "<", "|>", prose(5)]
)


@given(st.lists(st.lists(pieces, max_size=12).map("".join), min_size=1, max_size=3))
def test_remembered_pieces_give_the_tokens_of_the_whole_text(text, parts):
    tokenizer = Tokenizer(text.tokenizer, text.output_format)
    for n in range(len(parts)):
        whole = "".join(parts[: n + 1])
        tokens = tokenizer.encode(whole)
        assert tokens.tolist() == text.tokenizer.encode(whole, add_special_tokens=False)
        assert tokenizer.decode(tokens) == text.tokenizer.decode(tokens.tolist())


@settings(max_examples=150)
@given(
    st.lists(st.sampled_from(FRAGMENTS), max_size=14).map("".join),
    st.booleans(),
    st.sampled_from([Chat, Messages, Responses]),
)
def test_any_reply_that_we_emit_renders_when_it_is_sent_back(renderer, reply, cut, adapter):
    events, state = run_reply([reply.encode()], cut=cut, in_reasoning=True)
    first = [user("Go")]
    asked = {"input" if adapter is Responses else "messages": first}
    body = adapter(asked, "test").full_response([*events, Done(state.finish, Usage(1))])
    body = json.loads(msgspec.json.encode(body))
    echo = body.get("output") or (
        [body["choices"][0]["message"]] if adapter is Chat else [body] * (adapter is Messages)
    )
    after = render(renderer, [*first, *echo, user("On")], adapter=adapter)
    message = state.message()
    assert message.reasoning.strip() in after
    assert after.count("<|im_start|>") == 3 + bool(echo)
    assert after.count("<function=read>") >= len(message.calls)
