"""What the bodies of /v1/embeddings and /v1/rerank mean, and what their answers hold. It needs no model."""

import base64
import json

import msgspec
import numpy as np
import pytest
from openai.types import CreateEmbeddingResponse

from qmlxd.api.pooling import MAX_CHARACTERS, MAX_INPUTS, Embeddings, Rerank
from qmlxd.core.errors import RequestError
from qmlxd.core.pooling import PoolingResult, Truncation

EMBED = {"model": "m", "input": "a"}
RERANK = {"model": "m", "query": "q", "documents": ["a", {"text": "b", "id": 7}, "", "d"]}


def answer(adapter, values):
    result = PoolingResult(np.array(values, np.float32), num_tokens=9)
    return json.loads(msgspec.json.encode(adapter.response(result)))


@pytest.mark.parametrize(
    ("given", "inputs"),
    [("a", ["a"]), (["a", "12"], ["a", "12"]), ([0, 2], [[0, 2]]), ([[1], [2, 3]], [[1], [2, 3]])],
)
def test_each_form_of_input_is_read(given, inputs):
    assert Embeddings({"input": given}).request.inputs == inputs


def test_only_langchains_shape_of_token_input_is_suspect():
    shapes = [([[1]], "base64"), ([[1]], "float"), ([[1]], None), ([1], "base64")]
    requests = [Embeddings({"input": given, "encoding_format": form}).request for given, form in shapes]
    assert [request.may_be_tiktoken for request in requests] == [True, True, False, False]


def test_one_input_may_have_more_tokens_than_a_request_has_inputs():
    assert len(Embeddings({"input": [1] * (MAX_INPUTS + 1)}).request.inputs) == 1


@pytest.mark.parametrize(
    ("fields", "truncation"),
    [
        ({}, None),
        ({"truncate": False, "truncation": None, "max_tokens_per_doc": 0}, None),
        ({"truncate": "NONE"}, None),
        ({"truncate": True}, Truncation()),
        ({"truncate": "END"}, Truncation()),
        ({"truncation": True}, Truncation()),
        ({"truncate_prompt_tokens": -1, "truncation_side": "right"}, Truncation()),
        ({"truncate_prompt_tokens": 8}, Truncation(max_tokens=8)),
        ({"max_tokens_per_doc": 8}, Truncation(max_document_tokens=8)),
    ],
)
def test_a_text_is_cut_only_on_request_in_any_servers_spelling(fields, truncation):
    assert Rerank(RERANK | fields).request.truncation == truncation


@pytest.mark.parametrize(
    ("adapter", "fields", "param"),
    [
        (Embeddings, {"input": ""}, "input"),
        (Embeddings, {"input": []}, "input"),
        (Embeddings, {"input": None}, "input"),
        (Embeddings, {"input": ["a", ""]}, "input[1]"),
        (Embeddings, {"input": ["a", {"image": "b"}]}, "input[1]"),
        (Embeddings, {"input": [1, "a"]}, "input[1]"),
        (Embeddings, {"input": [[1], [2, -1]]}, "input[1][1]"),
        (Embeddings, {"input": [2**70]}, "input[0]"),
        (Embeddings, {"input": ["a"] * (MAX_INPUTS + 1)}, "input"),
        (Embeddings, {"dimensions": 0}, "dimensions"),
        (Embeddings, {"encoding_format": "int8"}, "encoding_format"),
        (Embeddings, {"input_type": "query"}, "input_type"),
        (Embeddings, {"normalize": False}, "normalize"),
        (Embeddings, {"truncate": "START"}, "truncate"),
        (Embeddings, {"truncation_side": "left"}, "truncation_side"),
        (Embeddings, {"truncate_prompt_tokens": 0}, "truncate_prompt_tokens"),
        (Rerank, {"query": ""}, "query"),
        (Rerank, {"documents": []}, "documents"),
        (Rerank, {"documents": ["a", {"image": "b"}]}, "documents[1]"),
        (Rerank, {"documents": ["a"] * (MAX_INPUTS + 1)}, "documents"),
        (Rerank, {"top_n": -1}, "top_n"),
        (Rerank, {"rank_fields": ["title"]}, "rank_fields"),
        (Rerank, {"max_chunks_per_doc": 5}, "max_chunks_per_doc"),
    ],
)
def test_a_bad_field_is_refused_by_name(adapter, fields, param):
    with pytest.raises(RequestError) as caught:
        adapter((EMBED if adapter is Embeddings else RERANK) | fields)
    assert (caught.value.status, caught.value.param) == (400, param)


def test_too_much_text_is_refused_and_a_query_counts_once_for_each_document():
    half = "a" * (MAX_CHARACTERS // 2)
    Embeddings({"input": [half, half]})
    for adapter, body in ((Embeddings, {"input": [half, half, "a"]}), (Rerank, RERANK | {"query": half})):
        with pytest.raises(RequestError, match="8,000,000 characters") as caught:
            adapter(body)
        assert caught.value.status == 413


def test_floats_and_base64_hold_the_same_vectors():
    vectors = np.random.default_rng(0).standard_normal((3, 5)).astype(np.float32)
    floats = CreateEmbeddingResponse.model_validate(answer(Embeddings(EMBED), vectors))
    assert [(each.index, each.embedding) for each in floats.data] == list(enumerate(vectors.tolist()))
    assert floats.usage.prompt_tokens == floats.usage.total_tokens == 9
    packed = answer(Embeddings(EMBED | {"encoding_format": "base64"}), vectors)["data"]
    assert b"".join(base64.b64decode(each["embedding"]) for each in packed) == vectors.tobytes()


def test_documents_come_back_best_first_and_equals_in_their_order():
    scores = [0.25, 0.5, 0.125, 0.5]
    assert Rerank(RERANK).request.documents == ["a", "b", "", "d"]
    assert answer(Rerank(RERANK | {"top_n": 3}), scores)["results"] == [
        {"index": 1, "relevance_score": 0.5, "document": {"text": "b", "id": 7}},
        {"index": 3, "relevance_score": 0.5, "document": {"text": "d"}},
        {"index": 0, "relevance_score": 0.25, "document": {"text": "a"}},
    ]
    bare = answer(Rerank(RERANK | {"top_n": 99, "return_documents": False}), scores)["results"]
    assert bare == [{"index": index, "relevance_score": scores[index]} for index in (1, 3, 0, 2)]
