"""Text to events. Every case is also read a character at a time, and at random cuts."""

import json
import random
from itertools import pairwise

import pytest

from qmlxd.core.events import Arguments, CallStart, Reasoning, Text, merged
from qmlxd.core.formats.output_format import OutputFormat
from qmlxd.reply.arguments.writer import InvalidCallError
from qmlxd.reply.loops import LoopDetector
from qmlxd.reply.parser import StreamParser
from tests.support.replies.output import FRAGMENTS, HERMES, MISTRAL, QWEN, TOOLS, bare, call, run_reply


def parse_pieces(pieces, output_format=QWEN, stops=(), cut=False, **options):
    parser = StreamParser(output_format, TOOLS, list(stops), **options)
    return merged([event for piece in pieces for event in parser.feed(piece)] + parser.finish(cut))


def parse(text, **options):
    events = parse_pieces([text], **options)
    assert events == parse_pieces(text, **options)
    return events


def called(**values):
    return [CallStart("read"), Arguments(json.dumps(values, ensure_ascii=False))]


@pytest.mark.parametrize(
    ("name", "written", "value"),
    [
        ("text", "    if x:\n", "    if x:\n"),
        ("text", "\n\n", "\n\n"),
        ("text", "", ""),
        *(("text", word, word) for word in ("null", "007", "true", '"quoted"', "{}")),
        ("flag", "True", True),
        ("flag", "None", None),
        ("flag", "perhaps", "perhaps"),
        ("count", "3.0", 3),
        ("count", "3.5", "3.5"),
        ("count", "1e999", "1e999"),
        ("items", '[1, {"a": null}]', [1, {"a": None}]),
        ("items", "['a', True]", ["a", True]),
        ("items", "[" * 300, "[" * 300),
        ("maybe", "null", None),
        ("maybe", "12", "12"),
        ("loop", "12", 12),
        ("undeclared", "12", "12"),
        *(
            ("text", tags, tags)
            for tags in (
                "a</parameter>b",
                "a\n</parameter>\nb",
                "</tool_call>",
                "x\n</parameter>\n</function>\ny",
                "</think>",
                f"Write it so:\n{call(text='inner')}\nand no other way.",
            )
        ),
    ],
)
def test_a_value_is_typed_by_its_schema_and_kept_whole(name, written, value):
    assert parse(call(**{name: written})) == called(**{name: value})


def test_text_and_parallel_calls():
    text = f"Thought.\n</think>\n\nLooking.\n\n{call(text='a', count=1)}\n{call()}\nDone."
    expected = [Reasoning("Thought."), Text("Looking."), *called(text="a", count=1), *called(), Text("\nDone.")]
    assert parse(text, in_reasoning=True) == expected


@pytest.mark.parametrize("ending", ["", "\n", "\n</think>", "\n</think>\n\n"])
@pytest.mark.parametrize("form", [call, bare])
def test_a_whole_call_that_ends_the_think_block_is_a_call(form, ending):
    assert parse(f"So.\n{form(text='a')}{ending}", in_reasoning=True) == [Reasoning("So."), *called(text="a")]


@pytest.mark.parametrize(
    "thought",
    [
        "I could use <tool_call> and <function=read> here.",
        f"Like {call(text='a')} but not yet.",
        call(text="a"),
        call(text="a").replace("read", "undeclared"),
        "<tool_call>\n<function=read>\n<parameter=text>\nnever closed",
    ],
)
def test_tags_in_the_reasoning_stay_prose_when_an_answer_follows(thought):
    assert parse(f"{thought}\n</think>\n\nNo.", in_reasoning=True) == [Reasoning(thought), Text("No.")]


@pytest.mark.parametrize("closer", ["", "\n</tool_call>"])
def test_a_call_with_no_opening_tag_is_a_call(closer):
    assert parse(f"Here.\n{bare(text='a')}{closer}") == [Text("Here."), *called(text="a")]


@pytest.mark.parametrize(
    "text",
    [
        "Write `<function=read>` to call it.",
        f"For example:\n```xml\n{call(text='a')}\n```",
        f"For example:\n{bare(text='a')}\nThat is all.",
        bare(text="a").replace("read", "undeclared"),
        "The tag </think> ends a thought, and <tool_call> starts a call.\n",
    ],
)
def test_a_quoted_example_stays_prose(text):
    assert parse(f"Hm.</think>\n\n{text}", in_reasoning=True) == [Reasoning("Hm."), Text(text)]


def test_a_cut_call_is_never_closed():
    whole = call(text="abc", count=12)
    for length in range(len("<tool_call>\n<function=read>"), len(whole)):
        start, arguments = parse(whole[:length], cut=True)
        assert start == CallStart("read")
        assert not arguments.text.endswith("}")


@pytest.mark.parametrize("name", ["text", "maybe"])
def test_a_long_argument_streams_while_it_is_written(name):
    parser = StreamParser(QWEN, TOOLS, [])
    parser.feed(f"<tool_call>\n<function=read>\n<parameter={name}>\n" + "x" * 50)
    assert all(parser.feed(piece) for _ in range(2500) for piece in ("\n<div>", ' "a" < b'))


def test_a_model_may_open_its_own_think_block():
    assert parse("\n<think>\nHm.\n</think>\n\nYes.", may_think=True) == [Reasoning("Hm."), Text("Yes.")]
    assert parse("<thing>", may_think=True) == [Text("<thing>")]


def test_json_calls_are_read_with_markers_and_without():
    block = '<tool_call>\n{"name": "read", "arguments": {"text": "</tool_call>"}}\n</tool_call>'
    assert parse(f"So.\n{block}\n{block}", output_format=HERMES) == [Text("So."), *called(text="</tool_call>") * 2]
    assert parse("<tool_call>junk</tool_call>", output_format=HERMES) == [Text("<tool_call>junk</tool_call>")]
    assert parse('[TOOL_CALLS]read[ARGS]{"count": 2}', output_format=MISTRAL) == called(count=2)
    assert parse('{"name": "read", "arguments": {}}', output_format=OutputFormat()) == called()


def test_any_cut_of_a_reply_into_tokens_gives_the_same_events():
    for seed in range(600):
        rng = random.Random(seed)
        text = "".join(rng.choices(FRAGMENTS, k=rng.randrange(15)))
        cuts = rng.sample(range(300), rng.randrange(60))
        check_cuts(text, cuts, rng.choice([QWEN, HERMES]), thinking=rng.random() < 0.5, cut=rng.random() < 0.5)


def check_cuts(text, cuts, output_format, thinking, cut):
    data = text.encode()
    edges = [0, *sorted(place for place in cuts if place < len(data)), len(data)]
    pieces = [data[start:end] for start, end in pairwise(edges)]
    options = {"output_format": output_format, "cut": cut, "in_reasoning": thinking, "may_think": not thinking}

    def outcome(tokens):
        try:
            events, reply = run_reply(tokens, **options)
        except InvalidCallError:
            return [], "invalid_tool_call"
        return events, reply.finish

    events, finish = outcome([data])
    for other in (pieces, [bytes([byte]) for byte in data]):
        assert outcome(other) == (events, finish), text
    if finish == "tool_calls":
        assert all(isinstance(json.loads(e.text), dict) for e in events if isinstance(e, Arguments))


def first_loop(tokens, place):
    detector = LoopDetector()
    return next((n for n, token in enumerate(tokens) if detector.add(token, place)), None)


@pytest.mark.parametrize("period", [1, 7, 50, 600])
def test_a_cycle_is_noticed_within_a_few_repeats(period):
    tokens = [*range(5000, 5100), *list(range(period)) * 1000]
    assert first_loop(tokens, "reasoning") == 99 + max(4 * period, 256)
    assert first_loop(tokens, "answer") == 99 + max(6 * period, 768)


def test_honest_repetition_is_left_alone():
    table = [token for row in range(500) for token in (1, 100 + row, 1, 0, 1, 0, 1, 0, 1, 2)]
    assert first_loop(table, "reasoning") is None
    assert first_loop([1, 0, 1, 0, 1, 2] * 100, "answer") is None


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        (
            f"{call(text='a')}\nI closed it with </parameter>.",
            [*called(text="a"), Text("I closed it with </parameter>.")],
        ),
        (f"{call(text='a')}\nAnd\n{bare(text='b')}", [*called(text="a"), Text("And"), *called(text="b")]),
        (f"<tool_call>\n{bare(text='a')}\nDone.", [*called(text="a"), Text("Done.")]),
        (call(text="a").replace("</function>\n", "") + call(text="b"), [*called(text="a"), *called(text="b")]),
        (call(text="a").replace("</parameter>\n", "") + call(text="b"), [*called(text="a"), *called(text="b")]),
        (f"```\nx = 1```\n{call(text='a')}\nDone.", [Text("```\nx = 1```"), *called(text="a"), Text("\nDone.")]),
    ],
)
def test_a_models_mistakes_around_a_call_lose_nothing(text, expected):
    assert parse(text) == expected


@pytest.mark.parametrize(
    "value", ["a</parameter><parameter=zzz>b", f"See:\n{call(maybe='x', count=1)}\n{'and so on ' * 99}", call(count=1)]
)
def test_a_value_may_quote_a_whole_call(value):
    assert parse(call(text=value, count=2)) == called(text=value, count=2)


def test_long_text_after_a_call_streams():
    parser = StreamParser(QWEN, TOOLS, [])
    assert merged(parser.feed(call(text="a") + "x" * 400))[:2] == called(text="a")
    assert parser.feed("more") == [Text("more")]
