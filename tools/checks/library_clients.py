"""Check that OpenAI's SDK, LangChain and LiteLLM embed, rerank and complete beside a conversation that stays warm.

    python -m tools.checks.library_clients [CLIENTS_VENV]

It clones the last commit, sets it up, and gets the two MiniLM models with `qmlxctl pull`, into an empty hub cache.
The agent's model is the scripted one, and a resident parrot completes. After each library, the agent takes a turn,
which may compute only what it added. Every vector and ranking must be the one that a plain HTTP request gets.

The libraries call their makers by default, so they run with the daemon in a network namespace that has only loopback,
with an empty environment. Needs Linux, unshare, ip, git and the hub.
"""

import json
import os
import shutil
import socket
import subprocess
import sys
import tempfile
import time
from contextlib import suppress
from importlib.metadata import version
from pathlib import Path

ROOT = Path(__file__).resolve().parents[2]
PACKAGES = ("openai", "langchain-openai", "langchain-cohere", "litellm")
EMBEDDER = "sentence-transformers/all-MiniLM-L6-v2"
RERANKER = "cross-encoder/ms-marco-MiniLM-L6-v2"
KEY = "dummy-key"
HOST = "http://127.0.0.1:8099"
AT_DAEMON = {"base_url": f"{HOST}/v1", "api_key": KEY}
QUERY = "How do I read a file?"
TEXTS = ["Otters hold hands.", "Call open() with the file's path, and then read() on the result.", "hello world"]
CODE = {"prompt": "def add(a, b):  # CUE_SUM\n    ", "max_tokens": 32, "temperature": 0}
MIDDLE = "return a + b"
MAX_TURN_TOKENS = 40  # a short message, with the template's markup


def post(path, **body):
    import httpx

    headers = {"Authorization": f"Bearer {KEY}"}
    return httpx.post(HOST + path, json=body, headers=headers, timeout=300).raise_for_status().json()


def check_vectors(vectors):
    expected = [each["embedding"] for each in post("/v1/embeddings", model=EMBEDDER, input=TEXTS)["data"]]
    pairs = [pair for both in zip(vectors, expected, strict=True) for pair in zip(*both, strict=True)]
    assert len(pairs) == 384 * len(TEXTS) and max(abs(ours - theirs) for ours, theirs in pairs) < 1e-5


def check_ranking(ranking):
    """`ranking` has the index and the score of the best two texts."""
    results = post("/v1/rerank", model=RERANKER, query=QUERY, documents=TEXTS, top_n=2)["results"]
    assert ranking == [(each["index"], each["relevance_score"]) for each in results] and ranking[0][0] == 1


def use_openai():
    import openai

    client = openai.OpenAI(**AT_DAEMON)
    check_vectors([each.embedding for each in client.embeddings.create(model=EMBEDDER, input=TEXTS).data])
    assert client.completions.create(model="coder", suffix="\n", **CODE).choices[0].text == MIDDLE
    chunks = client.completions.create(model="coder", suffix="", stream=True, **CODE)
    assert "".join(chunk.choices[0].text for chunk in chunks) == MIDDLE


def use_langchain():
    import openai
    from langchain_cohere import CohereRerank
    from langchain_openai import OpenAI, OpenAIEmbeddings

    check_vectors(
        OpenAIEmbeddings(model=EMBEDDER, check_embedding_ctx_length=False, **AT_DAEMON).embed_documents(TEXTS)
    )
    for text in TEXTS:  # by default it sends the ids of OpenAI's tokenizer, which would give a wrong vector
        try:
            OpenAIEmbeddings(model=EMBEDDER, **AT_DAEMON).embed_query(text)
        except openai.BadRequestError as error:
            assert "check_embedding_ctx_length=False" in error.message
        else:
            raise AssertionError(f"tiktoken's ids for {text!r} were taken")
    results = CohereRerank(model=RERANKER, base_url=HOST, cohere_api_key=KEY, top_n=2).rerank(TEXTS, QUERY)
    check_ranking([(each["index"], each["relevance_score"]) for each in results])
    assert OpenAI(model="coder", temperature=0, **AT_DAEMON).invoke(CODE["prompt"], suffix="\n") == MIDDLE


def use_litellm():
    import litellm

    at_daemon = {"api_base": f"{HOST}/v1", "api_key": KEY}
    for provider in ("openai", "hosted_vllm"):
        response = litellm.embedding(f"{provider}/{EMBEDDER}", TEXTS, **at_daemon)
        check_vectors([each["embedding"] for each in response.data])
    for provider in ("hosted_vllm", "cohere", "jina_ai"):
        response = litellm.rerank(f"{provider}/{RERANKER}", QUERY, TEXTS, top_n=2, api_base=HOST, api_key=KEY)
        check_ranking([(each["index"], each["relevance_score"]) for each in response.results])
    response = litellm.text_completion(model="text-completion-openai/coder", suffix="\n", **CODE, **at_daemon)
    assert response.choices[0].text == MIDDLE


def take_turn(messages):
    """Add a turn to the agent's conversation, and return the tokens reused and computed."""
    messages.append({"role": "user", "content": "CUE_HELLO"})
    response = post("/v1/chat/completions", messages=messages, temperature=0)
    messages.append(response["choices"][0]["message"])
    reused = response["usage"]["prompt_tokens_details"]["cached_tokens"]
    return reused, response["usage"]["prompt_tokens"] - reused


def run_isolated(home):
    """Run in the clients' Python, as the first process of its namespace, so that every other ends with it."""
    interfaces = [name for _, name in socket.if_nameindex()]
    if interfaces != ["lo"] or os.getpid() != 1:
        raise SystemExit(f"refusing to run the clients outside their namespace; the network has {interfaces}")
    subprocess.run(["ip", "link", "set", "lo", "up"], check=True)
    with (home / "daemon.txt").open("w") as output:
        serve = [".venv/bin/qmlxd", "serve", home / "agent", "--port", HOST.rpartition(":")[2]]
        daemon = subprocess.Popen(serve, stdout=output, stderr=output)
    while True:
        assert daemon.poll() is None, (home / "daemon.txt").read_text()
        with suppress(OSError), socket.create_connection(("127.0.0.1", int(serve[-1]))):
            break
        time.sleep(0.1)
    print(*(f"{package} {version(package)}" for package in PACKAGES), sep=", ")
    messages = [{"role": "system", "content": "Each line of this says nothing of note.\n" * 200}]
    print("The agent's first turn reused {} tokens and computed {}".format(*take_turn(messages)))
    for use in (use_openai, use_langchain, use_litellm):
        use()
        reused, computed = take_turn(messages)
        print(f"ok {use.__name__.removeprefix('use_')}; the next turn reused {reused} and computed {computed}")
        assert computed <= MAX_TURN_TOKENS
    log = [json.loads(line) for line in (home / "logs/qmlxd.log").read_text().splitlines()]
    assert not [line for line in log if "is ignored" in line["event"]], "a library's field was not known"


def isolate(venv):
    """Install and pull while there is a network, and then run this module again without one."""
    from tools import scripted_model
    from tools.real_clients import UNSHARE
    from tools.synthetic import parrot_model

    uv = shutil.which("uv") or ROOT / ".uv/bin/uv"
    subprocess.run([uv, "venv", "--quiet", "--allow-existing", venv], check=True)
    subprocess.run([uv, "pip", "install", "--quiet", "--python", venv / "bin/python", *PACKAGES], check=True)
    with tempfile.TemporaryDirectory(prefix="libraries-") as scratch:
        home = Path(scratch)
        clone = home / "clone"
        subprocess.run(["git", "clone", "--quiet", ROOT, clone], check=True)
        subprocess.run(["make", "--silent", "setup"], cwd=clone, check=True)
        env = {"PATH": os.environ["PATH"], "HOME": scratch, "QMLXD_HOME": scratch, "HF_HOME": str(home / "hub")}
        for model in (EMBEDDER, RERANKER):
            subprocess.run([".venv/bin/qmlxctl", "pull", model], cwd=clone, env=os.environ | env, check=True)
        scripted_model.build(home / "agent", scripted_model.TEMPLATE, scripted_model.SCRIPTS, odd_cuts=False)
        coder = parrot_model.build_coder(home / "coder")
        (home / "config.toml").write_text(f'api_key = "{KEY}"\n[models.coder]\nmodel = "{coder}"\nresident = true\n')
        (tokenizers,) = venv.glob("lib/*/site-packages/litellm/litellm_core_utils/tokenizers")
        env |= {"TIKTOKEN_CACHE_DIR": str(tokenizers), "LITELLM_LOCAL_MODEL_COST_MAP": "True"}  # both are downloads
        again = [venv / "bin/python", "-P", "tools/checks/library_clients.py", "--isolated", home]
        return subprocess.run([*UNSHARE, *again], cwd=clone, env=env).returncode


if __name__ == "__main__":
    match sys.argv[1:]:
        case ["--isolated", home]:
            run_isolated(Path(home))
        case []:
            sys.exit(isolate(Path.home() / ".cache/qmlxd-clients/libraries"))
        case [venv] if not venv.startswith("-"):
            sys.exit(isolate(Path(venv).absolute()))
        case _:
            sys.exit(__doc__)
