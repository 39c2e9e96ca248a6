"""OpenAI's SDK embeds, reranks and completes against one daemon, while an agent's conversation stays warm."""

import numpy as np
import openai
import pytest

from tests.support import ask, prose, system, user
from tools.process import Daemon
from tools.synthetic import parrot_model, pooling_models

KEY = "dummy-key"
TEXTS = ["Otters hold hands.", "a", "Call open() with the path of the file."]
CODE = {"model": "coder", "prompt": "def add(a, b): CUE_SUM", "temperature": 0}
pytestmark = pytest.mark.filterwarnings("ignore:deprecated")  # the SDK says so of /v1/completions


@pytest.fixture(scope="module")
def daemon(model, tmp_path_factory):
    home = tmp_path_factory.mktemp("home")
    (home / "config.toml").write_text(f"""
        api_key = "{KEY}"
        [models.embedder]
        model = "{pooling_models.build(home, "bert-embedder")}"
        [models.reranker]
        model = "{pooling_models.build(home, "bert-reranker")}"
        [models.coder]
        model = "{parrot_model.build_coder(home / "coder")}"
        resident = true
    """)
    with Daemon(model, home, "--served-model-name", "agent") as it:
        it.http.headers["Authorization"] = f"Bearer {KEY}"
        yield it


@pytest.fixture(scope="module")
def client(daemon):
    with openai.OpenAI(base_url=f"{daemon.url}/v1", api_key=KEY, max_retries=0) as it:
        yield it


def embed(client, given, **fields):
    return np.array([each.embedding for each in client.embeddings.create(model="embedder", input=given, **fields).data])


def test_the_sdk_embeds_reranks_and_completes_while_a_conversation_stays_warm(daemon, client):
    messages = [system(prose(300)), user("CUE_HELLO")]
    first = ask(daemon, messages)
    daemon.settle()
    records = daemon.records()

    vectors = embed(client, TEXTS)  # the SDK asks for base64
    assert vectors.shape == (3, 24) and not np.allclose(vectors[0], vectors[1], atol=1e-3)
    assert np.allclose(embed(client, TEXTS[2], encoding_format="float"), vectors[2], atol=1e-4)
    short = vectors[:, :8] / np.linalg.norm(vectors[:, :8], axis=1, keepdims=True)
    assert np.allclose(embed(client, TEXTS, dimensions=8), short, atol=1e-4)
    assert embed(client, TEXTS * 100).shape == (300, 24)  # an answer that is encoded on a thread

    body = {"model": "reranker", "query": "Which file?", "documents": TEXTS}
    results = client.post("/rerank", body=body, cast_to=object)["results"]
    assert sorted(each["document"]["text"] for each in results) == sorted(TEXTS)
    for path in ("/v2/rerank", "/rerank"):
        assert daemon.http.post(path, json=body | {"top_n": 1}).json()["results"] == results[:1]

    assert client.completions.create(**CODE, suffix="\n").choices[0].text == "return a + b"
    chunks = client.completions.create(**CODE, suffix="", stream=True)
    assert "".join(chunk.choices[0].text for chunk in chunks) == "return a + b"

    daemon.settle()
    assert records and daemon.records() == records
    second = ask(daemon, [*messages, first.message, user("CUE_DONE")])
    assert second.cached >= first.prompt and second.computed < 30


def test_what_would_give_a_wrong_result_is_refused(daemon, client):
    for model in ("agent", "reranker", "text-embedding-3-small", ""):
        response = daemon.http.post("/v1/embeddings", json={"model": model, "input": "a"})
        assert response.status_code in (400, 404) and response.json()["error"]["param"] == "model"
    with pytest.raises(openai.BadRequestError, match="embed"):
        client.chat.completions.create(model="embedder", messages=[user("Hello")])
    with pytest.raises(openai.BadRequestError, match="no fill-in-the-middle tokens"):
        client.completions.create(**CODE | {"model": "agent"}, suffix="\n")
    with pytest.raises(openai.BadRequestError, match="check_embedding_ctx_length=False"):
        embed(client, [[64, 293]])  # "a b", as LangChain sends it by default
    with pytest.raises(openai.BadRequestError, match=r'input 1 is too long.*"truncate": true'):
        embed(client, ["a", "a " * 100])
    cut = client.embeddings.create(model="embedder", input="a " * 100, extra_body={"truncate": True})
    assert cut.usage.prompt_tokens == 80
    for path in ("/v1/embeddings", "/v1/rerank", "/v2/rerank", "/rerank"):
        assert daemon.http.post(path, json={}, headers={"Authorization": "Bearer wrong"}).status_code == 401
