"""What the grammar of a schema or a required call lets through, and which schemas are refused."""

import json
import signal
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest

from qmlxd.core.errors import RequestError
from qmlxd.reply.grammar.constraint import write
from qmlxd.scheduler import grammar_process
from tests.support import ROOT, TOOLS, ask, user, wait_until
from tests.support.replies.judge import Judge
from tests.support.replies.output import call
from tools.checks.fuzz_schemas import chain

TEXT, WHOLE = {"type": "string"}, {"type": "integer"}
WIDE = {"properties": {f"p{n}": WHOLE for n in range(1000)}, "required": [f"p{n}" for n in range(8)]}


@pytest.fixture(scope="module")
def judge(model):
    return Judge(model)


def response_format(schema):
    return {"response_format": {"type": "json_schema", "json_schema": {"name": "s", "schema": schema}}}


def required_tool(schema):
    return {"tools": [{"type": "function", "function": {"name": "f", "parameters": schema}}], "tool_choice": "required"}


@pytest.mark.parametrize(
    ("schema", "good", "bad"),
    [
        ({"properties": {"a": TEXT, "b": WHOLE}, "required": ["a", "b"]}, {"b": 1, "a": "x </think>"}, {"a": "x"}),
        ({"properties": {"a": TEXT, "b": WHOLE}, "required": ["b"]}, {"b": 1, "a": "x"}, {"b": "x"}),
        ({"properties": {"a": WHOLE, "b": {"$ref": "#/properties/a"}}}, {"b": 1}, {"b": "x"}),
        ({"properties": {"a": {"enum": 5, "const": "é"}}}, {"a": "é"}, {"a": "2"}),
        ({"anyOf": [{"properties": {n: TEXT}, "required": [n]} for n in "ab"]}, {"b": "x"}, {"c": "x"}),
        ({"required": ["a"]}, {"a": "x"}, {}),
        (WIDE, {f"p{n}": 1 for n in (999, 5, 4, 3, 2, 1, 0, 6, 7)}, {f"p{n}": 1 for n in range(7)}),
    ],
)
def test_parameters_come_in_any_order_typed_and_complete(judge, schema, good, bad):
    grammar = judge.of_tools(schema)
    assert judge.accepts(grammar, call(**good))
    assert not judge.accepts(grammar, call(**bad))
    assert not judge.accepts(grammar, "No call.")
    assert not grammar.unenforced


LOOK_AHEAD = {"type": "string", "pattern": "^(?!no)"}
TREE = {"type": "array", "items": {"$ref": "#/$defs/tree"}, "uniqueItems": True}
INEXPRESSIBLE = [
    ("pattern", {"type": "array", "items": LOOK_AHEAD, "maxItems": 1}, ["no"], ["a", "b"]),
    ("pattern", {"type": "array", "items": {"anyOf": [LOOK_AHEAD, {"type": "null"}]}}, ["no", None], [1]),
    ("$ref", {"type": "array", "items": {"$ref": "#/$defs/absent"}}, [1, "x"], {}),
    ("$ref", {"type": "array", "items": {"$ref": "https://example.invalid/s.json"}}, [1], {}),
    ("format", {"type": "array", "items": {"type": "string", "format": "colour"}}, ["x"], [1]),
    ("uniqueItems", {"type": "array", "items": WHOLE, "uniqueItems": True}, [1, 1], ["x"]),
    ("uniqueItems", {"$ref": "#/$defs/tree"}, [[], [[]]], [[1]]),
    ("propertyNames", {"type": "object", "propertyNames": {"maxLength": 1}, "required": ["ab"]}, {"ab": 1}, {}),
    ("not", {"type": "integer", "not": {"const": 3}, "minimum": 2}, 3, 1),
    ("multipleOf", {"type": "integer", "multipleOf": 2**31}, 3, "x"),
    ("contains", {"type": "array", "contains": WHOLE, "minItems": 1}, ["x"], []),
    ("minProperties", {"type": "object", "properties": {"a": WHOLE, "b": WHOLE}, "minProperties": 2}, {}, {"a": "x"}),
    (
        "additionalProperties, patternProperties",
        {"type": "object", "patternProperties": {"^a": WHOLE, "b$": WHOLE}, "additionalProperties": False},
        {"ab": 1},
        [],
    ),
]


@pytest.mark.parametrize(("keyword", "part", "good", "bad"), INEXPRESSIBLE)
def test_only_what_a_grammar_cannot_express_is_left_unenforced(judge, keyword, part, good, bad):
    schema = {"type": "object", "properties": {"a": part}, "required": ["a"], "$defs": {"tree": TREE}}

    def as_json_call(value):
        return f"<tool_call>\n{json.dumps({'name': 'read', 'arguments': {'a': value}})}\n</tool_call>"

    forms = [
        ("the JSON schema", write(judge.constraint(schema)), lambda value: json.dumps({"a": value})),
        ("read", judge.of_tools(schema), lambda value: call(a=json.dumps(value))),
        ("read", judge.of_tools(schema, calls="json"), as_json_call),
    ]
    for owner, grammar, spell in forms:
        assert grammar.unenforced == [f"{owner}: {keyword}"]
        assert judge.accepts(grammar, spell(good))
        assert not judge.accepts(grammar, spell(bad))


@pytest.mark.parametrize(
    ("keyword", "odd", "arguments"),
    [
        ("pattern", {"properties": {"a": LOOK_AHEAD}}, {"a": "no"}),
        ("maxLength", {"properties": {"a": TEXT | {"maxLength": 100_000}}}, {"a": "x"}),
        ("$ref", {"properties": {"a": {"$ref": "#/nowhere"}}}, {"a": "x"}),
        ("patternProperties", {"patternProperties": {"^x": TEXT}}, {"xy": "z"}),
    ],
)
def test_one_odd_tool_can_be_called_and_loosens_no_other(judge, keyword, odd, arguments):
    grammar = judge.of_tools(odd, {"properties": {"n": WHOLE}})
    assert grammar.unenforced == [f"read: {keyword}"]
    assert judge.accepts(grammar, call(**arguments))
    assert judge.accepts(grammar, call(n=1).replace("=read", "=read1"))
    assert not judge.accepts(grammar, call(n="x").replace("=read", "=read1"))


def test_an_unenforced_keyword_is_served_and_logged(daemon):
    schema = {"type": "object", "properties": {"title": TEXT}, "propertyNames": LOOK_AHEAD}
    answered = ask(daemon, [user("CUE_JSON")], **response_format(schema))
    odd = required_tool({"properties": {"a": {"type": "array", "items": LOOK_AHEAD}}})
    called = ask(daemon, [user("CUE_READ")], tools=TOOLS + odd["tools"], tool_choice="required")
    assert json.loads(answered.text) == {"title": "Zebra"}
    assert called.message["tool_calls"][0]["function"]["arguments"] == '{"path": "notes.txt"}'
    wait_until(lambda: any(line["id"] == called.id for line in daemon.log("unenforced")))
    logged = {line["id"]: line["keywords"] for line in daemon.log("unenforced")}
    assert logged[answered.id] == ["the JSON schema: propertyNames"]
    assert logged[called.id] == ["f: pattern"]


@pytest.mark.parametrize("place", [response_format, required_tool])
@pytest.mark.parametrize("link", ["$ref", "allOf", "anyOf", "items", "properties"])
def test_a_chain_of_references_is_refused_past_the_stated_depth(daemon, place, link):
    response = daemon.http.post("/v1/chat/completions", json={"messages": [user("x")], **place(chain(1000, link))})
    assert response.status_code == 400
    assert "more than 256 schemas deep" in response.json()["error"]["message"]


def test_a_chain_within_the_depth_and_honest_recursion_are_enforced(judge):
    deep = grammar_process.write_safely(judge.constraint(chain(254, "$ref")))
    assert judge.accepts(deep, "1")
    assert not judge.accepts(deep, '"x"')
    with pytest.raises(RequestError, match="256"):
        write(judge.constraint(chain(255, "$ref")))
    node = {"type": "object", "properties": {"n": WHOLE, "kids": {"type": "array", "items": {"$ref": "#"}}}}
    tree = grammar_process.write_safely(judge.constraint(node))
    assert judge.accepts(tree, '{"kids": [{"kids": [{"n": 1}]}]}')
    assert not judge.accepts(tree, '{"kids": [{"kids": [{"n": "x"}]}]}')


def test_many_definitions_that_refer_to_each_other_are_not_deep(judge):
    any_node = {"anyOf": [{"$ref": f"#/$defs/n{n}"} for n in range(70)]}
    children = {"type": "array", "items": any_node}
    nodes = {f"n{n}": {"type": "object", "properties": {"k": {"const": n}, "c": children}} for n in range(70)}
    tree = grammar_process.write_safely(judge.constraint({"$ref": "#/$defs/n0", "$defs": nodes}))
    assert not tree.unenforced
    assert judge.accepts(tree, '{"k": 0, "c": [{"k": 69}]}')
    assert not judge.accepts(tree, '{"k": 0, "c": [{"k": 70}]}')


def test_a_schema_that_overflows_the_compilers_stack_ends_only_the_child(judge):
    """References by anchor are followed by the compiler, and not by the count of depth."""
    links = {f"d{n}": {"$anchor": f"a{n}", "$ref": f"#a{n + 1}"} for n in range(5000)}
    schema = {"$ref": "#a0", "$defs": links | {"end": {"$anchor": "a5000"}}}
    with pytest.raises(RequestError, match="too complex"):
        grammar_process.write_safely(judge.constraint(schema))


@pytest.mark.parametrize(
    ("schema", "says"),
    [
        ({"properties": {"a": {"type": "text"}}}, "'text' is not a type"),
        ({"type": "object", "required": "a"}, "`required` must be an array"),
        ({"type": "integer", "minimum": 3, "maximum": 2}, "no value fits"),
        ({"description": "x" * 5 * 2**20}, "over 4 MiB"),
    ],
)
def test_a_response_schema_that_is_wrong_is_refused_with_the_reason(judge, schema, says):
    with pytest.raises(RequestError, match=says):
        grammar_process.write_safely(judge.constraint(schema))


def test_no_fuzzed_schema_ends_a_process_by_a_signal_or_raises():
    fuzz = [sys.executable, "-m", "tools.checks.fuzz_schemas", "--count", "400"]
    run = subprocess.run(fuzz, cwd=ROOT, capture_output=True, text=True)
    assert run.returncode == 0, run.stderr[-2000:]
    outcomes = json.loads(run.stdout)
    assert min(outcomes["enforced"], outcomes["loosened"], outcomes["refused"]) > 20


def test_forced_tokens_are_the_coming_ones_and_looking_for_them_changes_no_mask(judge):
    lark = judge.of_tools({"properties": {"the path": TEXT}, "required": ["the path"]})
    looking, blind = (judge.grammars.compile(lark, drafts) for drafts in (True, False))
    tokens = judge.tokenizer.encode(call(**{"the path": "a b"})).tolist()
    foreseen = set()
    for place, token in enumerate(tokens):
        forced = looking.forced_tokens()
        assert forced == tokens[place : place + len(forced)]
        assert (looking.mask() == blind.mask()).all()
        foreseen.update(range(place, place + len(forced)))
        looking.advance(token)
        blind.advance(token)
    assert len(foreseen) > len(tokens) / 3


@pytest.mark.parametrize("schema", [{"type": "string", "pattern": "^a{100000000}$"}, {"const": "a" * 300_000}])
def test_more_forced_text_than_can_be_looked_at_fails_no_reply(judge, schema):
    grammar = judge.grammars.compile(write(judge.constraint(schema)), drafts=True)
    for character in '"aaa':
        (token,) = judge.tokenizer.encode(character).tolist()
        assert grammar.forced_tokens() == []
        assert grammar.mask()[token // 8] >> token % 8 & 1
        grammar.advance(token)


@pytest.fixture
def children(monkeypatch):
    """The child processes that are started, as they are."""
    started = []

    class Recorded(subprocess.Popen):
        def __init__(self, *arguments, **options):
            super().__init__(*arguments, **options)
            started.append(self)

    monkeypatch.setattr(subprocess, "Popen", Recorded)
    return started


@pytest.mark.parametrize("description", ["short", "long " * 100_000], ids=["small", "large"])
def test_a_refused_schema_is_remembered(judge, children, description):
    constraint = judge.constraint({"type": "integer", "minimum": 9, "maximum": 2, "description": description})
    for _ in range(2):
        with pytest.raises(RequestError, match="no value fits"):
            grammar_process.write_safely(constraint)
    assert len(children) == 1


def test_a_child_that_hangs_is_killed_and_its_schema_is_not_blamed(judge, children, monkeypatch):
    constraint = judge.constraint({"const": "in time"})
    with monkeypatch.context() as patch, ThreadPoolExecutor(1) as thread:
        patch.setattr(grammar_process, "MAX_SECONDS", 1)
        asked = thread.submit(grammar_process.write_safely, constraint)
        wait_until(lambda: children)
        children[0].send_signal(signal.SIGSTOP)
        assert asked.exception().status == 503
    assert children[0].returncode == -signal.SIGKILL
    assert judge.accepts(grammar_process.write_safely(constraint), '"in time"')
