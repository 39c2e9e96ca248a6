"""What the grammar of a required call lets through."""

import pytest

from qmlxd.engine.text import load_text
from qmlxd.errors import RequestError
from qmlxd.prompt.vocabulary import Vocabulary
from qmlxd.reply.grammar import Grammars
from qmlxd.request import Request, Tool, ToolChoice
from tests.test_reply import call

TEXT, WHOLE = {"type": "string"}, {"type": "integer"}
WIDE = {"properties": {f"p{n}": WHOLE for n in range(1000)}, "required": [f"p{n}" for n in range(8)]}


@pytest.fixture(scope="module")
def accepts(model):
    text = load_text(model)
    text.tokenizer.add_tokens(["<parameter=a>", "</parameter>"])
    vocabulary = Vocabulary(text.tokenizer, text.dialect)
    grammars = Grammars(text.tokenizer, vocabulary.token_bytes, len(text.tokenizer) + 9, text.dialect)

    def check(schema, reply):
        grammar = grammars.compile(Request(tools=[Tool("read", "", schema)], tool_choice=ToolChoice("required")))
        for token in vocabulary.encode(reply + "<|im_end|>").tolist():
            if not grammar.mask()[token // 8] >> token % 8 & 1:
                return False
            grammar.advance(token)
        return True

    check.grammars = grammars
    return check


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
def test_parameters_come_in_any_order_typed_and_complete(accepts, schema, good, bad):
    assert accepts(schema, call(**good))
    assert not accepts(schema, call(**bad))
    assert not accepts(schema, "No call.")


def test_an_unknown_format_is_ignored_and_a_rule_that_cannot_be_kept_is_refused(accepts):
    assert accepts.grammars.compile(Request(schema={"type": "string", "format": "colour"})).mask().any()
    with pytest.raises(RequestError, match="uniqueItems"):
        accepts.grammars.compile(Request(schema={"type": "array", "uniqueItems": True}))
