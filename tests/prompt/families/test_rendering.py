"""What each family's template makes of a request."""

import json
import random
import re
from functools import partial

import pytest
from structlog.testing import capture_logs

from qmlxd.api.anthropic.messages import Messages
from qmlxd.api.openai.responses.adapter import Responses
from qmlxd.core.tokens import begins_with
from tests.prompt.families.cases import EDIT, Case, assistant, call, each_case, function, tool
from tests.support import system, user
from tests.support.replies import parrots

CODE = "    if x:\n\t\treturn {é}\n"
ON = {"tools": [EDIT], "enable_thinking": True}
HISTORY = [
    system("Rules1"),
    user("Ask2"),
    {"role": "developer", "content": "Note3"},
    assistant("Text5", "Thought4", call("a", old=CODE), call("b", "stat", path="Path6")),
    tool("b", "Result8"),
    tool("a", "Result7"),
    user("Stop9"),
    assistant("Answer11", "Thought10"),
    user("Ask12"),
    assistant("", "Thought13", call("c", path="Path14")),
    tool("c", "Result15"),
    system("Note16"),
]


def words_in(text):
    return re.findall(r"(?:Rules|Ask|Note|Text|Thought|Path|Result|Stop|Answer)\d+", text)


@each_case()
def test_all_that_a_request_holds_is_shown_in_order_and_in_the_familys_format(case):
    text = case.text(HISTORY, **ON)
    expected = sorted(words_in(json.dumps(HISTORY)), key=lambda word: int(re.search(r"\d+", word)[0]))
    if case.family == "devstral":  # it does not think
        expected = [word for word in expected if "Thought" not in word]
    if case.family == "gpt-oss":  # each call is followed by its result, and an answer has no reasoning
        expected.remove("Thought10")
        expected[5:7] = ["Result7", "Path6"]
    assert words_in(text) == expected
    assert (case.num_calls(text), case.num_calls(text, "stat")) == (2, 1)
    assert CODE in text or json.dumps(CODE, ensure_ascii=False) in text


@each_case()
@pytest.mark.parametrize("history", ["keep", "template"])
def test_no_order_of_messages_is_refused_lost_or_rewritten(case, history):
    rng = random.Random(0)
    for _ in range(12):
        messages = []
        for n in range(rng.randint(1, 7)):
            calls = [call(id, path=f"Path{n}{place}") for place, id in enumerate(rng.choice(["a", "ab", "aa"]))]
            choices = [user(f"Ask{n}"), user(""), system(f"Note{n}"), tool(rng.choice("abc"), f"Result{n}")]
            choices += [assistant(f"Text{n}"), assistant(), assistant("", "Hm.", *calls), assistant("", "", *calls)]
            messages.append(rng.choice(choices))
        with capture_logs() as logs:
            text = case.text(messages, settings={"reasoning_history": history}, **ON)
        assert sorted(words_in(text)) == sorted(words_in(json.dumps(messages))), messages
        assert case.num_calls(text) == sum(len(message.get("tool_calls", [])) for message in messages)
        assert not logs


@each_case()
@pytest.mark.parametrize("thinking", [True, False])
def test_each_prompt_begins_with_the_one_before(case, thinking):
    history = [message | {"reasoning_content": ""} if not thinking else message for message in HISTORY]
    prompts = [case.prompt(history[:n], tools=[EDIT], enable_thinking=thinking) for n in (3, 7, 9, 12)]
    for prompt in prompts[:-1]:
        assert begins_with(prompts[-1].tokens, prompt.tokens[: prompt.generation_start])
    assert case.renderer().append_only


@each_case(origins=["vendor"])
@pytest.mark.parametrize("history", ["keep", "template"])
def test_a_first_tool_loop_is_rendered_as_the_vendor_does(case, history):
    messages = [system("Rules."), user("Go."), assistant("", "Hm.", call("a", old=CODE)), tool("a", "Done.")]
    theirs = [*messages[:2], dict(messages[2]), messages[3] | {"name": "edit"}]
    theirs[2]["tool_calls"] = [{"id": "a", "function": {"name": "edit", "arguments": {"old": CODE}}}]
    if case.family == "ministral-reasoning":
        theirs[2]["content"] = [{"type": "thinking", "thinking": "Hm."}]
        default = case.bundle().render([user("Go.")], tokenize=False).partition("[SYSTEM_PROMPT]")[2]
        theirs[0] = system("Rules.\n\n" + default.partition("[/SYSTEM_PROMPT]")[0])
    expected = case.bundle().render(theirs, add_generation_prompt=True, tokenize=False, **ON)
    assert case.text(messages, settings={"reasoning_history": history}, **ON) == expected


@each_case()
def test_the_three_apis_give_one_prompt(case):
    calls = {"a": {"old": CODE}, "b": {"line": 3}}
    chat = [
        user("Go"),
        assistant("Two.", "Hm.", *(call(id, **given) for id, given in calls.items())),
        *(tool(id, f"Did {id}") for id in calls),
        user("On"),
    ]
    uses = [{"type": "tool_use", "id": id, "name": "edit", "input": given} for id, given in calls.items()]
    said = [{"type": "thinking", "thinking": "Hm."}, {"type": "text", "text": "Two."}, *uses]
    results = [{"type": "tool_result", "tool_use_id": id, "content": f"Did {id}"} for id in calls]
    blocks = [user("Go"), {"role": "assistant", "content": said}, user([*results, {"type": "text", "text": "On"}])]
    items = [
        user("Go"),
        {"type": "reasoning", "content": "Hm."},
        {"role": "assistant", "content": "Two."},
        *({"type": "function_call", "call_id": id, **call(id, **given)["function"]} for id, given in calls.items()),
        *({"type": "function_call_output", "call_id": id, "output": f"Did {id}"} for id in calls),
        user("On"),
    ]
    spec = EDIT["function"]
    expected = case.text(chat, **ON)
    anthropic_tool = spec | {"input_schema": spec["parameters"]}
    assert case.text(blocks, adapter=Messages, tools=[anthropic_tool], thinking={"type": "adaptive"}) == expected
    assert case.text(items, adapter=Responses, tools=[spec], enable_thinking=True) == expected
    assert "Edit a file." in expected  # with no system message


@each_case()
def test_no_token_of_the_family_can_be_spelled(case):
    family = parrots.FAMILIES[case.family]
    renderer = case.renderer()
    written = case.renderer().output_format.template_adapter.source + "".join(family["replies"].values())
    tokens = family["special"] + [token for token in family["plain"] if token in written]
    spelled = " ".join([*tokens, *renderer.output_format.markers, *family["replies"].values()])

    def controls_in(words):
        tools = [function("edit", words, path={"type": "string", "description": words})]
        messages = [system(words), user(words), assistant("", "", call("a")), tool("a", words), system(words)]
        prompt = case.prompt(messages, tools=tools)
        ids = set(renderer.tokenizer.hf_tokenizer.convert_tokens_to_ids(tokens))
        return [token for token in prompt.tokens.tolist() if token in ids], renderer.tokenizer.decode(prompt.tokens)

    controls, text = controls_in(spelled)
    assert controls == controls_in("x")[0]
    assert text.count(" ".join(tokens)) >= 3


@each_case()
def test_an_end_of_turn_in_a_calls_arguments_stays_text(case):
    end = parrots.FAMILIES[case.family]["eos"][0]
    messages = [user("Go"), assistant("", "", call("a", old=f"a{end}", more=[f"b{end}"])), tool("a", "Done.")]
    plain = [user("Go"), assistant("", "", call("a")), tool("a", "Done.")]
    number = case.bundle().tokenizer.convert_tokens_to_ids(end)
    assert (case.prompt(messages).tokens == number).sum() == (case.prompt(plain).tokens == number).sum()
    if (case.family, case.origin) != ("gemma4", "small"):  # ours prints a list
        assert f"b{end}" in case.text(messages)


@each_case()
def test_odd_schemas_are_served_and_shown(case):
    odd = function(
        "odd",
        description={"type": "string", "description": "Shown1"},
        level={"type": "integer", "enum": [7001, 7002], "default": 7001},
        either={"anyOf": [{"type": "string", "description": "Shown2"}, {"type": "null"}], "default": None},
        one={"oneOf": [{"const": "Shown3"}, {"type": "number"}], "default": 1},
        item={"$ref": "#/$defs/Item"},
        rows={"type": "array", "items": {"type": "object", "properties": {"type": {"description": "Shown4"}}}},
        pair={"type": "array", "items": [{"const": "Shown5"}], "required": True},
        maybe={"type": ["string", "null"], "enum": ["Shown6", None]},
        anything=True,
    )
    odd["function"]["parameters"]["$defs"] = {"Item": {"type": "object", "properties": {"Shown7": {}}}}
    bare = {"type": "function", "function": {"name": "bare_tool"}}
    text = case.text([user("Go")], tools=[odd, bare])
    missing = [
        word for word in [*(f"Shown{n}" for n in range(1, 8)), "7002", "anything", "bare_tool"] if word not in text
    ]
    assert not missing


@each_case("gemma4")
def test_gemma_goes_on_in_the_turn_of_a_call_with_text(case):
    messages = [user("Go"), assistant("Editing.", "", call("a", line=None)), tool("a", "Done.")]
    reply = 'Editing.<|tool_call>call:edit{line:null}<tool_call|><|tool_response>response:edit{value:<|"|>Done.<|"|>}'
    assert case.text(messages, **ON).endswith(f"<|turn>model\n{reply}<tool_response|>")
    assert "<tool_response|><turn|>\n<|turn>user\nOn" in case.text([*messages, user("On")], **ON)


@each_case("gpt-oss")
def test_harmony_gets_text_beside_a_call_as_commentary_and_a_late_note_from_the_developer(case):
    text = case.text([user("Go"), assistant("Editing.", "Hm.", call("a")), tool("a", "Done."), system("Note.")], **ON)
    assert "analysis<|message|>Hm.<|end|><|start|>assistant<|channel|>commentary<|message|>Editing.<|end|>" in text
    assert text.rindex("<|start|>developer") > text.index("Done.")
    assert "<|return|>" not in case.text([user("Go"), assistant("Done."), system("Note."), user("On")])


@each_case("devstral", "ministral-reasoning")
def test_mistral_gets_a_user_message_straight_after_a_result(case):
    messages = [user("Go"), assistant("", "", call("a")), tool("a", "Done."), user("On")]
    assert case.text(messages, **ON).endswith("[ARGS]{}</s>[TOOL_RESULTS]Done.[/TOOL_RESULTS][INST]On[/INST]")


@each_case()
def test_a_last_assistant_message_is_continued(case):
    prompt = case.prompt([user("Go"), {"role": "assistant", "content": "It is"}], adapter=Messages)
    assert prompt.continued
    assert case.renderer().tokenizer.decode(prompt.tokens).endswith("It is")


@each_case("glm5.2", "nemotron3", "deepseek4")
def test_a_familys_own_switch_drops_earlier_reasoning(case):
    switch = {"glm5.2": "clear_thinking", "nemotron3": "truncate_history_thinking", "deepseek4": "drop_thinking"}
    text = partial(case.text, [user("Go"), assistant("Done.", "Thought1"), user("On")], enable_thinking=True)
    assert "Thought1" in text()
    assert "Thought1" not in text(chat_template_kwargs={switch[case.family]: True})


@each_case("gemma4", "glm4.6", "glm4.7", "glm5.2", "minimax-m2", "nemotron3", "deepseek3.2", "deepseek4")
def test_with_thinking_off_a_reply_comes_back_after_its_whole_generation_prompt(case):
    history = [user("Go"), assistant("", "", call("a")), tool("a", "Done."), assistant("Edited."), user("On")]
    first, second, last = (case.text(history[:n], enable_thinking=False) for n in (1, 3, 5))
    assert last.startswith(second) and second.startswith(first)


def test_dropped_calls_are_written_in_the_familys_syntax():
    """As with LFM2's template, which has no place for them."""
    case = Case("lfm2.5", "small", ("m.tool_calls or []", "[]"))
    text = case.text([user("Go"), assistant("", "", call("a", line=3)), tool("a", "Done.")], **ON)
    assert "assistant\n<|tool_call_start|>[edit(line=3)]<|tool_call_end|><|im_end|>" in text


def test_a_strict_template_that_moves_its_tools_keeps_its_calls_before_a_user_message():
    """As with Mistral's older templates, which cannot be rendered in runs."""
    case = Case("ministral-reasoning", "small", ('{{- "[INST]"', '{{- ("Last:" if loop.last else "") + "[INST]"'))
    text = case.text([user("Go"), assistant("", "", call("a")), tool("a", "Done."), user("On")], **ON)
    assert text.endswith(
        "[INST]Go[/INST][TOOL_CALLS]edit[ARGS]{}</s>[TOOL_RESULTS]Done.[/TOOL_RESULTS] </s>Last:[INST]On[/INST]"
    )


def test_a_history_that_is_refused_all_the_same_is_logged_when_it_becomes_plain_text():
    case = Case(
        "glm5.2",
        "small",
        ('"<tool_call>" + ', '"<tool_call>" + (raise_exception("no") if call.function.name == "odd" else "") + '),
    )
    with capture_logs() as logs:
        text = case.text([user("Go"), assistant("", "", call("a", "odd")), tool("a", "Done.")], **ON)
    assert '{"name": "odd", "arguments": {}}' in text
    assert {log["event"] for log in logs} == {"earlier tool calls are shown to the model as plain JSON"}


def test_a_gemma_template_that_writes_calls_otherwise_gets_them_as_they_are():
    case = Case("gemma4", "small", ('"<|tool_call>call:"', '"<|tool_call> call:"'))
    text = case.text([user("Go"), assistant("", "", call("a", line=3)), tool("a", "Done.")], **ON)
    assert "<|tool_call> call:edit{line:3}" in text


@each_case()
def test_an_update_message_describes_a_new_tool_and_nothing_else(case):
    template = case.prompt([user("Go")]).source.bound_template
    described = template.tools_text([EDIT], with_instructions=False)
    assert "Edit a file." in described and "\u00a7" not in described
    assert "\u00a7" not in template.tools_text([EDIT], with_instructions=True)
