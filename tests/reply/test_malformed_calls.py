"""Malformed Qwen calls that are repaired, and values that only quote tags. Every text is read whole and in pieces."""

import json
import random

import pytest

from qmlxd.core.events import Arguments, merged
from qmlxd.reply.parser import StreamParser
from qmlxd.reply.text_buffer import TextBuffer
from tests.support import user
from tests.support.replies.output import QWEN
from tests.support.replies.qwen_calls import (
    FILLER,
    SH,
    Damage,
    plain_text,
    quoting_text,
    read,
    read_every_way,
    some_arguments,
    sound_call,
    sound_function,
)
from tools import scripted_model
from tools.process import Daemon

LS = {"cmd": "ls"}
LOOK = {"cmd": "ls", "why": "look"}
FUNCTION = "<function=sh>\n"
CMD = "<parameter=cmd>\nls\n</parameter>\n"
WHY = "<parameter=why>\nlook\n</parameter>\n"
OPEN_CALL = f"<tool_call>\n{FUNCTION}<parameter=cmd>\n"
ENDING = "\n</parameter>\n</function>\n</tool_call>"
LONG_TEXT = FILLER * 120

MALFORMED = {
    "no closer before the next parameter": (f"{FUNCTION}<parameter=cmd>\nls\n{WHY}</function>", LOOK),
    "no closer at all": (f"{FUNCTION}<parameter=cmd>\nls", LS),
    "no closer after the last parameter": (f"{FUNCTION}{CMD}<parameter=why>\nlook\n</function>", LOOK),
    "a closer twice": (f"{FUNCTION}{CMD}</parameter>\n</function>", LS),
    "a closer three times": (f"{FUNCTION}{CMD}</parameter>\n</parameter>\n{WHY}</function>", LOOK),
    "closers swapped": (f"{FUNCTION}<parameter=cmd>\nls\n</function>\n</parameter>", LS),
    "the key as the closer": (f"{FUNCTION}<parameter=cmd>\nls\n</cmd>\n{WHY}</function>", LOOK),
    "</param> as the closer": (f"{FUNCTION}<parameter=cmd>\nls\n</param>\n{WHY}</function>", LOOK),
    "no </function>": (f"{FUNCTION}{CMD}".strip(), LS),
    "<tool_call> twice": (f"<tool_call>\n{FUNCTION}{CMD}</function>", LS),
    "the function closed early": (f"{FUNCTION}{CMD}</function>\n{WHY}</function>", LOOK),
    "a parameter twice": (f"{FUNCTION}{CMD}{CMD}</function>", LS),
    "a parameter again after another": (f"{FUNCTION}{CMD}{WHY}{CMD}</function>", LOOK),
    "the function tag twice": (f"{FUNCTION}{FUNCTION}{CMD}</function>", LS),
    "a parameter tag with no >": (f"{FUNCTION}{CMD}<parameter=why\nlook\n</parameter>\n</function>", LOOK),
    "a function tag with no >": (f"<function=sh\n{CMD}</function>", LS),
    "a key in quotes": (f'{FUNCTION}<parameter="cmd">\nls\n</parameter>\n</function>', LS),
    "spaces and single quotes": ("<function = 'sh' >\n<parameter = 'cmd' >\nls\n</parameter>\n</function>", LS),
    "names as attributes": ('<function name="sh">\n<parameter name="cmd">ls</parameter>\n</function>', LS),
    "all on one line": ("<function=sh><parameter=cmd>ls</parameter><parameter=why>look</parameter></function>", LOOK),
    "the last tags on one line": (f"{FUNCTION}<parameter=cmd>\nls</parameter><parameter=why>look</parameter>", LOOK),
    "stray closers": (f"{FUNCTION}{CMD}</function>\n</function>\n</function_invocation>", LS),
    "carriage returns": (sound_function(LOOK).replace("\n", "\r\n"), LOOK),
    "JSON": ('{"name": "sh", "arguments": {"cmd": "ls"}}', LS),
    "JSON with parameters": ('{"parameters": {"cmd": "ls"}, "name": "sh"}', LS),
    "JSON with a string": ('{"name": "sh", "arguments": "{\\"cmd\\": \\"ls\\"}"}', LS),
    "JSON with no last brace": ('{"name": "sh", "arguments": {"cmd": "ls"}', LS),
    "JSON with a brace too many": ('{"name": "sh", "arguments": {"cmd": "ls"}}}', LS),
    "JSON that quotes tags": ('{"name": "sh", "arguments": {"cmd": "}</tool_call>"}}', {"cmd": "}</tool_call>"}),
    "JSON as OpenAI nests it": ('{"type": "function", "function": {"name": "sh", "arguments": {"cmd": "ls"}}}', LS),
    "JSON as Python spells it": ("{'name': 'sh', 'arguments': {'cmd': 'ls'}}", LS),
    "JSON in a code fence": ('```json\n{"name": "sh", "arguments": {"cmd": "`ls`"}}\n```', {"cmd": "`ls`"}),
    "fenced JSON with no last brace": ('```\n{"name": "sh", "arguments": {"cmd": "ls"}\n```', LS),
    "closers again after an array": (
        f"{FUNCTION}<parameter=steps>\n[1]</parameter>\n\n</parameter>\n</function>\n</parameter>\n</function>",
        {"steps": [1]},
    ),
    "JSON inside the function": (f'{FUNCTION}{{"cmd": "ls"}}\n</function>', LS),
    "JSON with an encoded array": ('{"name": "sh", "arguments": {"steps": "[1]"}}', {"steps": [1]}),
    "an array encoded twice": (sound_function({"steps": '"[\\"a\\"]"'}), {"steps": ["a"]}),
    "an object encoded twice": (sound_function({"env": '"{\\"A\\": 1}"'}), {"env": {"A": 1}}),
    "a string that looks encoded": (sound_function({"cmd": '"[\\"a\\"]"'}), {"cmd": '"[\\"a\\"]"'}),
}
each_malformed_call = pytest.mark.parametrize(("written", "arguments"), MALFORMED.values(), ids=MALFORMED)


def wrapped(text):
    return f"<tool_call>\n{text}\n</tool_call>"


@each_malformed_call
def test_a_malformed_call_gives_one_call_and_no_stray_text(written, arguments):
    reading = read_every_way(wrapped(written))
    assert reading.calls == [("sh", json.dumps(arguments))]
    assert reading.text == ""


@each_malformed_call
def test_a_malformed_call_loses_nothing_around_it(written, arguments):
    reading = read_every_way(f"Twice.\n{wrapped(written)}\n{wrapped(written)}\nDone.")
    assert reading.arguments == [arguments, arguments]
    assert reading.text == "Twice.\nDone."


@each_malformed_call
def test_a_long_answer_may_follow_a_malformed_call(written, arguments):
    reading = read_every_way(f"{wrapped(written)}\n{LONG_TEXT}")
    assert (reading.arguments, reading.text) == ([arguments], LONG_TEXT)


@pytest.mark.parametrize(
    "answer",
    [
        "It ended with `</parameter></function></tool_call>`, as it should.",
        "Between two stands </parameter><parameter=why>, as here.",
        "Each is written\n<parameter=NAME>\nVALUE\n</parameter>\nand so on.",
    ],
)
def test_the_answer_after_a_call_may_mention_tags(answer):
    reading = read_every_way(f"{sound_call(LS)}\n{answer}")
    assert (reading.arguments, reading.text) == ([LS], answer)


@each_malformed_call
def test_a_malformed_call_may_end_the_think_block(written, arguments):
    text = f"So.\n{wrapped(written)}"
    reading = read_every_way(text, in_reasoning=True)
    assert reading.arguments == [arguments]
    assert (reading.reasoning, reading.text) == ("So.", "")

    parser = StreamParser(QWEN, [SH], [], in_reasoning=True)
    parser.feed(text)
    assert parser.would_end_in_calls()


@each_malformed_call
def test_a_malformed_call_in_reasoning_that_goes_on_stays_prose(written, arguments):
    thought = f"Like\n{wrapped(written)}\nbut no."
    reading = read_every_way(f"{thought}\n</think>\n\nNo.", in_reasoning=True)
    assert (reading.reasoning, reading.text, reading.calls) == (thought, "No.", [])


@each_malformed_call
def test_the_output_limit_never_closes_a_malformed_call(written, arguments):
    text = f"<tool_call>\n{written}\n"
    for length in range(len(text) + 1):
        reading = read([text[:length]], cut=True)
        assert reading == read(text[:length], cut=True)
        for _, unfinished in reading.calls:
            with pytest.raises(json.JSONDecodeError):
                json.loads(unfinished)


def test_tags_after_arguments_in_json_add_a_key_but_never_repeat_one():
    as_json = f"{FUNCTION}{json.dumps(LS)}\n"
    assert read_every_way(wrapped(f"{as_json}{WHY}</function>")).arguments == [LOOK]
    assert read_every_way(wrapped(f"{as_json}{CMD}</function>")).arguments == [LS]


@pytest.mark.parametrize(("write", "in_reasoning"), [(sound_call, True), (sound_function, False)])
def test_only_the_first_call_counts_where_one_is_allowed_and_examples_could_stand(write, in_reasoning):
    text = f"{write(LS)}\n{write(LOOK)}"
    assert read_every_way(text, in_reasoning=in_reasoning).arguments == [LS, LOOK]
    assert read_every_way(text, in_reasoning=in_reasoning, one_call=True).arguments == [LS]


@pytest.mark.parametrize("between", ["and then its parameters, such as", "{its parameters}"])
def test_tags_with_words_between_them_stay_prose_where_an_example_could_stand(between):
    text = f"{FUNCTION}{between}\n{CMD}</function>"
    reading = read_every_way(text)
    assert (reading.text, reading.calls) == (text, [])


@pytest.mark.parametrize("text", ['{"name": "sh", "arguments": {"cmd": ls}}', '{"cmd": "ls"}', '{"name": "sh'])
def test_json_that_is_no_call_stays_text(text):
    reading = read_every_way(f"Hm.\n{wrapped(text)}")
    assert (reading.text, reading.calls) == (f"Hm.\n{wrapped(text)}", [])


@pytest.mark.parametrize(
    "value",
    [
        "ls <parameter=why>\nlook",
        "ls\n <parameter=why>\nlook",
        "ls\n<parameter=undeclared>\nlook",
        "ls\n<parameter=cmd>\nls",
        "ls\n<function=other>\n<parameter=why>\nlook\n</function>",
        "<function=other> takes\n<parameter=why>\nlook",
        "ls\n</parameter>\n<parameter=cmd>\npwd",
        "ls\n</parameter>\n<parameter=cmd>\nls -l",
        "ls\n</parameter>\n<parameter=cmd>\nls\n</parameter>\nand more",
        'tags = "</parameter><parameter=why>"\nprint(tags)',
    ],
)
def test_a_parameter_tag_that_may_not_end_the_value_is_its_text(value):
    assert read_every_way(sound_call({"cmd": value})).arguments == [{"cmd": value}]


def test_a_key_that_comes_again_with_another_value_of_the_same_length_is_not_dropped():
    arguments = {"cmd": "ls", "why": "look\n</parameter>\n<parameter=cmd>\nrm"}
    assert read_every_way(sound_call(arguments)).arguments == [arguments]


def test_a_parameter_tag_ends_the_value_again_after_a_quoted_function():
    example = sound_function({"why": "inner"})
    assert read_every_way(sound_call({"cmd": f"{example}\n<parameter=why>\nlook"})).arguments == [
        {"cmd": example, "why": "look"}
    ]


@pytest.mark.parametrize(
    "value",
    [
        "</parameter>",
        "ends in </parameter>",
        "a last line of its own\n</parameter>\n",
        "x\n</function>",
        f"x{ENDING}",
        f"x{ENDING}\nand a little more",
        f'ending = "</parameter></function></tool_call>"\n{"and much more " * 400}',
        "a carriage return\r",
        "<parameter>\n1\n</parameter>",
        "<parameters>\n<param>\n1\n</param>\n</parameters>",
        "<cmd>\nls\n</cmd>",
        f"{CMD}{WHY}".strip(),
        f"{OPEN_CALL}an example that is never finished",
        f"{sound_call(LOOK)}\n{sound_call(LS)}",
    ],
)
@pytest.mark.parametrize("rest", [{}, {"why": "look"}], ids=["last", "first"])
def test_a_value_that_quotes_tags_stays_whole(value, rest):
    arguments = {"cmd": value} | rest
    reading = read_every_way(f"{sound_call(arguments)}\n{sound_call(LS)}")
    assert reading.arguments == [arguments, LS]
    assert reading.text == ""


MENTIONED_CALLS = {
    "a grep": "grep -n '<function=sh><parameter=cmd>' log.txt",
    "a sentence": "It opens with <function=NAME> <parameter=KEY> and so on.",
    "a test": 'assert parse("<tool_call><function=get_weather><parameter=city>Par") is None',
    "a diff": "@@\n <function=f>\n <parameter=a>\n-1\n+2\n </parameter>\n+<parameter=b>\n+3\n+</parameter>",
}
QUOTING_VALUES = MENTIONED_CALLS | {
    "an unfinished example": f"{OPEN_CALL}Par",
    "an unfinished example, then mentions": f'{OPEN_CALL}Par\nstart = "<tool_call>"\nend = "</tool_call>"',
    "an example with no last tags": f"{FUNCTION}{CMD}".strip(),
    "a whole example, then a mention": f"{sound_call(LOOK)}\n{MENTIONED_CALLS['a grep']}",
    "a whole example, then an unfinished one": f"{sound_call(LOOK)}\n{LONG_TEXT}\n{OPEN_CALL}Par",
    "another format": f'<invoke name="sh">\n<parameter name="cmd">ls</parameter>\n</invoke>\n{LONG_TEXT}',
    "closers in a code fence": f"Every call ends with\n\n```{ENDING}\nand no more\n```\n{LONG_TEXT}",
    "closers in a string": f'text = """ls{ENDING}\nDone."""\n{LONG_TEXT}',
    "closers that end a string": f'ls{ENDING}"""\n{LONG_TEXT}',
    "two closers": f"x\n</parameter>\n</function>\n{LONG_TEXT}",
    "a list of the tags": "<tool_call>\n</tool_call>\n</parameter>",
    "an XML element": '<parameter name="a">1</parameter>',
    "an XML element named param": '<param name="a">\n1\n</param>\n<parameter=undeclared>\n2',
}
each_quoting_value = pytest.mark.parametrize("value", QUOTING_VALUES.values(), ids=QUOTING_VALUES)
each_place = pytest.mark.parametrize("rest", [{}, {"why": LONG_TEXT}], ids=["last", "first"])


@each_quoting_value
@each_place
@pytest.mark.parametrize("answer", ["", "`ls` is running.", LONG_TEXT], ids=["none", "short", "long"])
def test_a_value_that_quotes_tags_does_not_swallow_the_answer(value, rest, answer):
    arguments = {"cmd": value} | rest
    reading = read_every_way(f"{sound_call(arguments)}\n{answer}")
    assert (reading.arguments, reading.text) == ([arguments], answer)


@each_quoting_value
def test_a_value_that_quotes_tags_does_not_swallow_a_long_call(value):
    calls = [{"cmd": value}, {"cmd": LONG_TEXT}]
    assert read_every_way("\n".join(map(sound_call, calls))).arguments == calls


@each_quoting_value
@pytest.mark.parametrize(("write", "in_reasoning"), [(sound_call, True), (sound_function, False)])
def test_a_call_where_an_example_could_stand_may_quote_tags(value, write, in_reasoning):
    reading = read_every_way(write({"cmd": value}), in_reasoning=in_reasoning)
    assert (reading.arguments, reading.text, reading.reasoning) == ([{"cmd": value}], "", "")


def test_a_call_may_lack_its_last_tag():
    assert read_every_way(f"<tool_call>\n{sound_function(LS)}").arguments == [LS]


def test_a_call_in_json_that_is_cut_short_is_the_answers_text():
    text = '<tool_call>\n{"name": "sh", "arguments": {"cmd": "ls'
    reading = read_every_way(text, cut=True)
    assert (reading.text, reading.calls) == (text, [])


# Each value reads exactly like a call's own structure, so it does not come back unchanged.
AMBIGUOUS_VALUES = {
    "a declared parameter's tag that starts a line starts that parameter": ("ls\n<parameter=why>\nlook", [LOOK]),
    "</parameter> and a new key, after a line break": ("ls\n</parameter><parameter=why>look", [LOOK]),
    "</parameter> and a new key, before a line break": ("ls</parameter><parameter=why>\nlook", [LOOK]),
    "</parameter> and a copy of an earlier parameter drops the copy": (f"ls\n</parameter>\n{WHY}{CMD[:18]}", [LOOK]),
    "</parameter> as the last line, with no other tag, is dropped": ("ls\n</parameter>", [LS]),
    "closing tags and then another call make two calls": (f"ls{ENDING}\n{OPEN_CALL}pwd", [LS, {"cmd": "pwd"}]),
    "so they do with text between, if no fence is open": (f"ls{ENDING}\nAnd\n{OPEN_CALL}pwd", [LS, {"cmd": "pwd"}]),
    "tags that may end a call, then an unclosed example, make two calls": (
        f"ls\n</parameter>\n</function>\nAnd\n{OPEN_CALL}pwd",
        [LS, {"cmd": "pwd"}],
    ),
    "the second of two whole examples is a real call if an unfinished one follows": (
        f"{sound_call(LS)}\n{sound_call(LOOK)}\n{OPEN_CALL}pwd",
        [{"cmd": OPEN_CALL + "ls"}, LOOK, {"cmd": "pwd"}],
    ),
}


@pytest.mark.parametrize(("value", "calls"), AMBIGUOUS_VALUES.values(), ids=AMBIGUOUS_VALUES)
def test_a_value_that_reads_exactly_like_structure_is_taken_for_it(value, calls):
    assert read_every_way(sound_call({"cmd": value})).arguments == calls


def test_three_closing_tags_in_a_value_with_no_other_tag_end_the_call_once_400_characters_follow():
    short = {"cmd": f"ls{ENDING}\n{'x' * 350}"}
    assert read_every_way(sound_call(short)).arguments == [short]
    reading = read_every_way(sound_call({"cmd": f"ls{ENDING}\n{'x' * 400}"}))
    assert (reading.arguments, reading.text) == ([LS], "x" * 400 + ENDING)


def test_an_unclosed_example_runs_on_to_the_end_of_a_later_call_if_text_stands_between():
    value = f"{OPEN_CALL}Par{ENDING}\nAnd\n{OPEN_CALL}ls"
    assert read_every_way(f"{OPEN_CALL}{value}{ENDING}").arguments == [{"cmd": value}]


@pytest.mark.parametrize(
    "value", ["ls</parameter>", "ls\n</parameter>\n", "ls\n</parameter>\n</function>"], ids=["inline", "blank", "two"]
)
def test_closing_tags_that_are_either_repeats_or_a_strings_end_stay_in_the_string(value):
    assert read_every_way(sound_call({"cmd": value})).arguments == [{"cmd": value}]


@pytest.mark.parametrize(
    ("start", "max_held"),
    [(f"{OPEN_CALL}a</parameter><parameter=why>b", 2000), (f"{OPEN_CALL}ls{ENDING}\n", 400)],
    ids=["tags that may start the next parameter", "the three closing tags"],
)
def test_the_stream_pauses_at_doubtful_tags_for_a_bounded_time(start, max_held):
    parser = StreamParser(QWEN, [SH], [])
    parser.feed(start)
    assert not parser.feed("x" * (max_held - 50))
    assert parser.feed("x" * 50)


def test_the_stream_pauses_at_other_tags_that_may_end_the_call_until_the_values_real_end():
    parser = StreamParser(QWEN, [SH], [])
    parser.feed(f"{OPEN_CALL}ls\n</parameter>\n</function>\n")
    assert not parser.feed(LONG_TEXT)
    assert LONG_TEXT in merged(parser.feed(ENDING))[0].text


def test_the_stream_pauses_at_tags_in_an_example_until_its_fence_closes():
    parser = StreamParser(QWEN, [SH], [])
    parser.feed(f"{OPEN_CALL}```\n{OPEN_CALL}ls")
    assert "</tool_call>" not in str(parser.feed(ENDING))
    assert "</tool_call>" in str(merged(parser.feed("\n```\nmore")))


def test_text_may_stand_between_two_calls_that_quote_tags():
    calls = [{"cmd": "a </function> b"}, {"cmd": "x\n</parameter>\n</function>\ny"}]
    reading = read_every_way("\nAnd\n".join(map(sound_call, calls)))
    assert (reading.arguments, reading.text) == (calls, "And")


def test_the_output_limit_does_not_close_a_call_at_tags_in_a_code_fence():
    assert read_every_way(f"{OPEN_CALL}```{ENDING}\nand", cut=True).unfinished


def test_any_mistakes_at_any_cuts_give_the_intended_calls():
    mistakes = 0
    for seed in range(400):
        rng = random.Random(seed)
        intended = [some_arguments(rng, plain_text) for _ in range(rng.randint(1, 3))]
        damage = Damage(rng, chance=0.3)
        text = "\n".join(damage.call(arguments) for arguments in intended)
        reading = read_every_way(text, seed, in_reasoning=seed % 3 == 0)
        assert reading.arguments == intended, text
        assert (reading.text, reading.reasoning) == ("", ""), text
        mistakes += damage.mistakes
    assert mistakes > 2000


def test_any_sound_call_that_quotes_tags_comes_back_unchanged():
    for seed in range(300):
        rng = random.Random(seed)
        intended = [some_arguments(rng, quoting_text) for _ in range(rng.randint(1, 2))]
        text = "\n".join(sound_call(arguments) for arguments in intended)
        reading = read_every_way(text, seed)
        assert reading.arguments == intended, text
        assert reading.text == "", text


def test_any_call_at_any_output_limit_is_a_start_of_the_whole_call():
    for seed in range(300):
        rng = random.Random(seed)
        text = sound_call(some_arguments(rng, quoting_text))
        length = rng.randrange(len("<tool_call>\n<function=sh>"), len(text))
        reading = read_every_way(text[:length], seed, cut=True)
        assert reading.unfinished, text[:length]
        with pytest.raises(json.JSONDecodeError):
            json.loads(reading.calls[0][1])


@pytest.mark.parametrize(
    "start",
    [
        f"<tool_call>\n<function=sh\n{WHY}{WHY}</parameter>\n<parameter='cmd'\n",
        f"<tool_call>\n{FUNCTION}<parameter=why>\nlook\n</tool_call>\n{OPEN_CALL}",
        f"{OPEN_CALL}```\n{sound_call(LOOK)}\n```\n",
        f'{OPEN_CALL}text = """{sound_call(LOOK)}"""\n',
        f"{OPEN_CALL}<function name='f'>\n</function>\n",
        *(f"{OPEN_CALL}{value}{ENDING[:14]}<parameter=why>\n" for value in MENTIONED_CALLS.values()),
    ],
)
def test_a_long_argument_streams_after_repairs_and_quoted_tags(start):
    parser = StreamParser(QWEN, [SH], [])
    parser.feed(start + "word " * 500)
    for _ in range(100):
        assert merged(parser.feed("more ")) == [Arguments("more ")]


@pytest.mark.parametrize(
    ("start", "unit", "end", "in_reasoning"),
    [
        (OPEN_CALL, "</parameter>\n", "", False),
        (OPEN_CALL, "x\n</tool_call>\n", "", False),
        (OPEN_CALL, "x\n</parameter>\n<parameter=cmd>\ny", "", False),
        (OPEN_CALL, OPEN_CALL, "", False),
        ("", sound_call({"cmd": OPEN_CALL}), "", False),
        ("", f"{OPEN_CALL}x\n</tool_call>\nAnd\n", "", False),
        ("", sound_call({"cmd": "```"}) + "And\n", "", False),
        (OPEN_CALL, f"{sound_call(LS)}\n", ENDING, False),
        ("", '<tool_call>{"name": "', "", False),
        ("", f"{sound_function(LS)}\n", "No.", False),
        ("", OPEN_CALL, "</think>", True),
        (OPEN_CALL, "word ", ENDING, True),
    ],
)
def test_reading_is_linear_in_the_length_of_the_text(monkeypatch, start, unit, end, in_reasoning):
    steps = []
    peek = TextBuffer.peek
    monkeypatch.setattr(TextBuffer, "peek", lambda self: steps.append(None) or peek(self))

    def work(units):
        steps.clear()
        read([start, *[unit] * units, end], in_reasoning=in_reasoning)
        return len(steps)

    assert work(400) < 5 * work(100)


def test_repairs_through_a_real_server(tmp_path):
    pieces = [
        *("<tool_call>", "\n<function=sh\n<param", 'eter="cmd">\nls -', "l\n<parameter=steps>\n", '"[\\"a\\"]"\n</par'),
        *("ameter>\n</parameter>\n</function>\n</func", "tion>\n</function_invocation>\n", "</tool_call>"),
    ]
    scripts = {"CUE_SLIP": (["List the", " files."], pieces)}
    scripted_model.build(tmp_path / "model", scripted_model.TEMPLATE, scripts, odd_cuts=False)
    body = {"messages": [user("CUE_SLIP")], "tools": [SH.spec()], "temperature": 0, "max_tokens": 50}
    (tmp_path / "home").mkdir()
    with Daemon(tmp_path / "model", tmp_path / "home") as daemon:
        whole = daemon.http.post("/v1/chat/completions", json=body).json()["choices"][0]
        stream = daemon.http.post("/v1/chat/completions", json=body | {"stream": True}).text

    function = {"name": "sh", "arguments": '{"cmd": "ls -l", "steps": ["a"]}'}
    assert [call["function"] for call in whole["message"]["tool_calls"]] == [function]
    assert not whole["message"]["content"]
    assert whole["finish_reason"] == "tool_calls"

    chunks = [json.loads(line.removeprefix("data: ")) for line in stream.split("\n") if line.startswith("data: {")]
    deltas = [chunk["choices"][0]["delta"] for chunk in chunks]
    streamed = [call["function"]["arguments"] for delta in deltas for call in delta.get("tool_calls", [])]
    assert "".join(streamed) == function["arguments"]
    assert not any(delta.get("content") for delta in deltas)
    assert chunks[-1]["choices"][0]["finish_reason"] == "tool_calls"
