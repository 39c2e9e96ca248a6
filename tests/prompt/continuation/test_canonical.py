from itertools import pairwise

import pytest
from hypothesis import given
from hypothesis import strategies as st

from qmlxd.core.request import Call, Message
from qmlxd.prompt.continuation.canonical import MessageHasher
from qmlxd.prompt.documents import DocumentEnd
from qmlxd.scheduler.cache.placement import add_documents, plan_checkpoints

EDIT = {"properties": {"all": {"default": False}, "again": {"$ref": "#/$defs/edit"}}}
SCHEMA = {
    "$defs": {"edit": EDIT, "loop": {"anyOf": [{"$ref": "#/$defs/loop"}] * 50}},
    "properties": {
        "limit": {"default": 10},
        "edits": {"items": {"$ref": "#/$defs/edit"}},
        "maybe": {"anyOf": [EDIT, {"type": "null"}]},
        "either": {"oneOf": [{"default": 1}, {"default": 2}]},
        "loop": {"$ref": "#/$defs/loop"},
        "odd": {"properties": 3, "items": [], "anyOf": {}, "$ref": "#/properties/limit/default/x"},
    },
}


@pytest.mark.parametrize(
    ("one", "other", "agree"),
    [
        ({}, {"limit": 10.0}, True),
        ({"limit": 1.0}, {"limit": 1}, True),
        ({"edits": [{"a": 1, "b": 2}]}, {"edits": [{"all": False, "b": 2, "a": 1}]}, True),
        ({"maybe": {"again": {}}}, {"maybe": {"again": {"all": False}}}, True),
        ({"loop": {"a": [1], "b": 2}, "odd": {"a": [{}]}}, {"odd": {"a": [{}]}, "loop": {"b": 2, "a": [1]}}, True),
        ({}, {"limit": "10"}, False),
        ({}, {"either": 1}, False),
        ({"limit": 1}, {"limit": True}, False),
        ({"edits": [{}]}, {"edits": [{"all": 0}]}, False),
        ({"edits": [1, 2]}, {"edits": [2, 1]}, False),
        ({"text": '{"a": 1}'}, {"text": '{"a":1}'}, False),
        ({"text": "\u00e9"}, {"text": "e\u0301"}, False),
    ],
)
def test_arguments_mean_the_same_after_key_order_and_defaults_alone(one, other, agree):
    first, second = (
        MessageHasher({"f": SCHEMA}).hash_of(Message("assistant", calls=[Call(str(id(each)), "f", each)]))
        for each in (one, other)
    )
    assert first.agrees_with(second) == agree


@pytest.mark.parametrize("other", [Message("assistant", "Yes. ", "Why not"), Message("assistant", "Yes.", "Why not?")])
def test_a_reply_with_other_text_or_reasoning_means_something_else(other):
    hash_of = MessageHasher({}).hash_of
    assert not hash_of(Message("assistant", "Yes.", "Why not")).agrees_with(hash_of(other))


@given(st.lists(st.builds(DocumentEnd, st.integers(0, 40_000), st.booleans()), max_size=8), st.integers(0, 20_000))
def test_documents_states_stand_a_spacing_apart(documents, start):
    marks = plan_checkpoints(start, 40_000, [], 8192, 10**6)
    add_documents(marks, start, documents, 8192)
    saved = sorted(position for position, kind in marks.items() if kind == "prefix")
    assert bool(saved) == any(start + 1024 <= end.position < 40_000 for end in documents)
    assert all(later - earlier >= 8192 for earlier, later in pairwise(saved))
