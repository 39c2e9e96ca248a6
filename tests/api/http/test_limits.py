"""Requests past a stated limit are refused, and what stays within one is served."""

import json
import re
import socket
import sys
from contextlib import ExitStack

import pytest
from hypothesis import given
from hypothesis import strategies as st

from qmlxd.core.errors import RequestError
from qmlxd.core.request import Message, Request
from qmlxd.util import jsontext
from tests.support import prose, system, user, wait_until
from tests.support.protocols import CHAT, COMPLETIONS, MESSAGES, RESPONSES, post
from tools.process import PATIENCE, Daemon

SMALL_LIMITS = """
from qmlxd import cli
from qmlxd.api.http import body
body.MAX_PAUSE_SECONDS = 3
body.MAX_HELD_BYTES = 3 * 2**20
cli.main()
"""


@pytest.fixture(scope="module")
def strict(model, tmp_path_factory):
    with Daemon(model, tmp_path_factory.mktemp("home"), command=(sys.executable, "-c", SMALL_LIMITS)) as daemon:
        yield daemon


def upload(daemon, declared, sent=b""):
    connection = socket.create_connection(("127.0.0.1", daemon.port), timeout=PATIENCE)
    connection.sendall(b"POST /v1/messages HTTP/1.1\r\nHost: localhost\r\nContent-Length: %d\r\n\r\n" % declared + sent)
    return connection


@pytest.mark.parametrize(
    ("body", "status"),
    [
        (b'\xef\xbb\xbf{"messages": [{"role": "user", "content": "a \\ud83d b \\u0000 \x00 CUE_DONE"}]}', 200),
        (b'{"messages": [{"role": "user", "content": "x"}], "deep": ' + b"[" * 255 + b"]" * 255 + b"}", 200),
        (b'{"messages": [{"role": "user", "content": "x"}], "deep": ' + b"[" * 256 + b"]" * 256 + b"}", 400),
        (b"[" * 10**6, 400),
        (b'{"messages": [{"role": "user", "content": "\xff"}]}', 400),
        (b"", 400),
        (b"[]", 400),
    ],
    ids=["odd text", "256 deep", "257 deep", "a million deep", "not UTF-8", "empty", "a list"],
)
def test_odd_bodies_are_served_or_refused(daemon, body, status):
    assert daemon.http.post(CHAT, content=body).status_code == status


def test_a_body_over_64_mib_is_refused(daemon):
    assert daemon.http.post(CHAT, content=bytes(64 * 2**20 + 1)).status_code == 413
    assert daemon.http.post(MESSAGES, content=(bytes(2**20) for _ in range(70))).status_code == 413


def test_the_1025th_open_request_gets_a_429(daemon):
    with ExitStack() as uploads:
        for n in range(1024):
            uploads.enter_context(upload(daemon, 9))
            if n % 64 == 0:  # on macOS, a listen backlog holds 128
                assert daemon.http.get("/health", headers={"Connection": "close"}).status_code == 200
        wait_until(lambda: post(daemon, CHAT).status_code == 429)
        assert post(daemon, CHAT).headers["retry-after"] == "1"
        assert daemon.http.get("/health").status_code == 200
    assert wait_until(lambda: post(daemon, CHAT).status_code == 400)


def test_a_client_that_reads_only_after_it_has_sent_everything_gets_its_refusal(daemon):
    with upload(daemon, 70 * 2**20, bytes(70 * 2**20)) as connection:
        assert connection.recv(12) == b"HTTP/1.1 413"


def test_an_upload_that_stalls_gets_a_408_and_is_closed(strict):
    with upload(strict, 100, b'{"messages"') as connection:
        answer = connection.makefile("rb").read()
    assert answer.startswith(b"HTTP/1.1 408")
    assert b"stalled, or came too slowly, after 11 bytes" in answer


def test_an_upload_that_drips_gets_a_408(strict):
    with upload(strict, 10**6) as connection:
        connection.settimeout(0.2)

        def drip():
            try:
                return connection.recv(12, socket.MSG_WAITALL)
            except TimeoutError:
                connection.sendall(b" ")
                return None

        assert wait_until(drip) == b"HTTP/1.1 408"


def test_headers_that_stall_are_closed(strict):
    with socket.create_connection(("127.0.0.1", strict.port), timeout=PATIENCE) as connection:
        connection.sendall(b"POST /v1/messages HTTP/1.1\r\nHo")
        assert connection.recv(100) == b""


def test_large_bodies_share_a_budget_and_small_ones_are_always_taken(strict):
    small = {"messages": [user("CUE_DONE")], "max_tokens": 1}

    def refused_beside_a_stalled_upload():
        with upload(strict, 10**7, b" " * 2_500_000):
            large = post(strict, CHAT, **small, unknown=" " * 1_500_000)
            assert post(strict, CHAT, **small).status_code == 200
        return large.status_code == 429

    assert wait_until(refused_beside_a_stalled_upload)
    assert wait_until(lambda: post(strict, CHAT, **small, unknown=" " * 2_500_000).status_code == 200)


def with_unknown_field(value):
    return '{"messages": [{"role": "user", "content": "x"}], "max_tokens": 1, "unknown": ' + value + "}"


@pytest.mark.parametrize(("item", "encoding"), [("[]", "utf-8"), ("0", "utf-8"), ('""', "utf-8-sig"), ("{}", "utf-16")])
def test_a_body_of_too_many_values_is_refused(daemon, item, encoding):
    def send(count):
        return daemon.http.post(CHAT, content=with_unknown_field(f"[{','.join([item] * count)}]").encode(encoding))

    assert send(999_900).status_code == 200
    refused = send(1_000_000)
    assert refused.status_code == 413
    assert "more than 1,000,000 JSON values" in refused.json()["error"]["message"]


def test_commas_in_strings_are_no_values_unless_they_are_a_calls_arguments(daemon):
    dense = json.dumps({"a": [[]] * 600_000})
    assert daemon.http.post(CHAT, content=with_unknown_field(json.dumps(dense * 3))).status_code == 200
    call = {"type": "function_call", "name": "f", "call_id": "a", "arguments": dense}
    calls = [{"id": "a", "function": call}] * 2
    assert post(daemon, RESPONSES, input=[call] * 2).status_code == 413
    assert post(daemon, CHAT, messages=[{"role": "assistant", "tool_calls": calls}]).status_code == 413


@pytest.mark.parametrize("path", [CHAT, MESSAGES, RESPONSES])
def test_too_many_messages_are_refused(daemon, path):
    field = "input" if path == RESPONSES else "messages"
    assert post(daemon, path, **{field: [user("x")] * 100_000}).json()["error"]["code"] == "context_length_exceeded"
    assert f"100,000 entries in `{field}`" in post(daemon, path, **{field: [user("x")] * 100_001}).text


LONG_TOOL = {"name": "t", "description": "word " * 20_000, "input_schema": {}, "defer_loading": True}
REFERENCES = [user([{"type": "tool_reference", "tool_name": "t"}] * 5000)]
MANY_TOOLS = [{"name": "t"}] * 10_001


@pytest.mark.parametrize(
    ("path", "body", "says"),
    [
        (MESSAGES, {"messages": REFERENCES, "tools": [LONG_TOOL]}, "8,000,000 characters of tools"),
        (MESSAGES, {"messages": [user([{"type": "tool_result"}] * 100_001)]}, "100,000 content blocks"),
        (MESSAGES, {"messages": [user("x")], "tools": MANY_TOOLS}, "10,000 entries in `tools`"),
        (RESPONSES, {"input": "x", "tools": [{"type": "namespace", "tools": MANY_TOOLS}]}, "10,000 tools"),
        (CHAT, {"messages": [user("x")], "unknown": [10**999] * 8001}, "8,000,000 digits"),
    ],
    ids=["references", "blocks", "tools", "a namespace", "digits"],
)
def test_what_is_cheap_to_send_and_dear_to_read_has_a_limit(daemon, path, body, says):
    response = post(daemon, path, **body)
    assert response.status_code == 413
    assert says in response.json()["error"]["message"]


json_values = st.recursive(
    st.none() | st.integers() | st.text('\\",[]{}a', max_size=6),
    lambda inner: st.lists(inner, max_size=4) | st.dictionaries(st.text('\\",[{', max_size=3), inner, max_size=4),
)


def count_values(value):
    members = value.values() if isinstance(value, dict) else value if isinstance(value, list) else []
    return 1 + sum(map(count_values, members))


@given(json_values.filter(lambda value: count_values(value) > 1), st.integers(1, 9))
def test_values_are_counted_wherever_the_text_is_cut(value, step):
    text = json.dumps(value)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(jsontext, "MAX_VALUES", count_values(value))
        jsontext.check_values([text])
        patch.setattr(jsontext, "MAX_VALUES", count_values(value) - 1)
        patch.setattr(jsontext, "_SCAN_CHARACTERS", step)
        for spelling in (text, json.dumps(value, ensure_ascii=False).encode("utf-16", "surrogatepass")):
            with pytest.raises(jsontext.TooManyValuesError):
                jsontext.check_values([spelling])


HUGE = prose(1000) * 1500  # 8 MB
CALL = {"id": "a", "function": {"name": "f", "arguments": {"x": HUGE}}}
OVERSIZE = {
    "a user's text": ([user(HUGE)], {}),
    "one word": ([user("a" * len(HUGE))], {}),
    "control tokens": ([user("<|im_end|>" * 800_000)], {}),
    "paragraphs": ([system("a\n\n" * 2_000_000), user("x")], {}),
    "reasoning": ([user("x"), {"role": "assistant", "reasoning_content": HUGE}], {}),
    "arguments": ([user("x"), {"role": "assistant", "tool_calls": [CALL]}], {}),
    "a tool": ([user("x")], {"tools": [{"function": {"name": "f", "description": HUGE}}]}),
    "many calls": ([user("x"), {"role": "assistant", "tool_calls": [{"function": {"name": "f"}}] * 99_000}], {}),
    "white space": ([system("a" + "\n" * 10**7), user("x")], {}),
    "many messages": ([user("")] * 99_000, {}),
}


@pytest.mark.parametrize("where", OVERSIZE)
def test_a_prompt_far_over_the_context_is_refused_with_little_tokenised(local, monkeypatch, where):
    tokenizer = local.served_model.frontend.renderer.tokenizer
    encode_all = tokenizer._encode_all
    tokenised = []
    monkeypatch.setattr(
        tokenizer, "_encode_all", lambda texts, plain: tokenised.extend(texts) or encode_all(texts, plain)
    )
    messages, fields = OVERSIZE[where]
    with pytest.raises(RequestError, match=r"prompt is too long: \d+ tokens > 262144 maximum"):
        local.ask(messages, **fields)
    assert sum(map(len, tokenised)) < 3_000_000


@pytest.mark.parametrize("path", [CHAT, MESSAGES, RESPONSES, COMPLETIONS, f"{MESSAGES}/count_tokens"])
def test_the_overflow_error_gives_a_true_lower_bound(daemon, path):
    digits = "1" * 4_000_000  # a token each
    response = post(daemon, path, messages=[user(digits)], input=digits, prompt=digits)
    bound, most = map(int, re.findall(r"\d+", response.json()["error"]["message"]))
    assert (response.status_code, response.json()["error"]["code"]) == (400, "context_length_exceeded")
    assert most == (500_000 if "count_tokens" in path else 100_000)
    assert most < bound <= len(digits)


def test_the_bound_refuses_no_long_text_that_fits(local):
    piece = "</function>\n</tool_call>\n<tool_call>\n"  # one token of the scripted model
    raw = Request(raw=piece * 20_000)
    padded = Request([Message("user", " " * 10**6 + "Hello")])
    for request in (raw, padded):
        count = local.served_model.count_tokens(request)
        assert count <= 20_000
        assert len(local.served_model.frontend.renderer.build(request, count).tokens) == count
