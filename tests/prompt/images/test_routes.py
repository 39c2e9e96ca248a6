"""Images through a real daemon, with the official SDKs."""

import json
import signal

import anthropic
import msgspec
import openai
import pytest
from structlog.testing import capture_logs

from qmlxd.api.anthropic.messages import Messages
from qmlxd.api.http import body
from qmlxd.api.openai.chat import Chat
from qmlxd.ctl.agents import configs, launch
from tests.support import TOOLS, Local, ask, report, user, wait_until
from tests.support.prompts.pictures import BLUE, DONE, GREEN, GREETING, RED, as_url, b64, filled, part, showing
from tools.process import Daemon

NOTE = "[image omitted: this model reads only text]"


@pytest.fixture(scope="module")
def daemon(model, tmp_path_factory):
    with Daemon(model, tmp_path_factory.mktemp("home")) as it:
        yield it


def block(image):
    return {"type": "image", "source": {"type": "base64", "media_type": "image/jpeg", "data": b64(image)}}


def chat(daemon, image, in_a_result):
    messages = [showing(image)]
    if in_a_result:
        call = {"id": "c", "type": "function", "function": {"name": "read", "arguments": "{}"}}
        result = {"role": "tool", "tool_call_id": "c", "content": [part(image)]}
        messages = [user("CUE_READ"), {"role": "assistant", "tool_calls": [call]}, result]
    with openai.OpenAI(base_url=f"{daemon.url}/v1", api_key="none") as client:
        return client.chat.completions.create(model="m", messages=messages, temperature=0).choices[0].message.content


def responses(daemon, image, in_a_result):
    content = [{"type": "input_image", "image_url": as_url(image), "detail": "auto"}]
    items = [{"role": "user", "content": content}]
    if in_a_result:
        call = {"type": "function_call", "call_id": "c", "name": "read", "arguments": "{}"}
        items = [user("CUE_READ"), call, {"type": "function_call_output", "call_id": "c", "output": content}]
    with openai.OpenAI(base_url=f"{daemon.url}/v1", api_key="none") as client:
        first = client.responses.create(model="m", input=items, temperature=0)
        again = client.responses.create(model="m", input="Again.", previous_response_id=first.id, temperature=0)
    assert again.usage.input_tokens_details.cached_tokens >= first.usage.input_tokens
    return again.output_text


def messages(daemon, image, in_a_result):
    turns = [user([block(image)])]
    if in_a_result:
        call = {"role": "assistant", "content": [{"type": "tool_use", "id": "c", "name": "read", "input": {}}]}
        turns = [user("CUE_READ"), call, user([{"type": "tool_result", "tool_use_id": "c", "content": [block(image)]}])]
    with anthropic.Anthropic(base_url=daemon.url, api_key="none") as client:
        counted = client.messages.count_tokens(model="m", messages=turns).input_tokens
        reply = client.messages.create(model="m", messages=turns, max_tokens=50, extra_body={"temperature": 0})
    assert counted == reply.usage.input_tokens + reply.usage.cache_read_input_tokens > 64
    return reply.content[0].text


@pytest.mark.parametrize("in_a_result", [False, True], ids=["from the user", "from a tool"])
@pytest.mark.parametrize("route", [chat, responses, messages])
def test_the_reply_follows_the_colour(daemon, route, in_a_result):
    assert [route(daemon, filled(colour), in_a_result) for colour in (BLUE, RED)] == [DONE, GREETING]


URL = as_url(filled(BLUE))
OTHER_PARTS = {
    "with alt text": {"type": "image_url", "image_url": {"url": URL}, "text": "A square"},
    "a file": {"type": "file", "file": {"file_data": URL, "filename": "a.png"}},
    "an input file": {"type": "input_file", "file_data": URL},
    "a URL field": {"type": "image", "url": URL},
    "a base64 field": {"type": "image", "base64": b64(filled(BLUE)), "mime_type": "image/png"},
}
RESULT = {"type": "function_call_output", "call_id": "c"}
OTHER_ITEMS = {
    "a lone item": {"type": "input_image", "image_url": URL},
    "a lone part": {**RESULT, "output": {"type": "input_image", "image_url": URL}},
    "MCP's result": {**RESULT, "output": {"content": [{"type": "image", "data": b64(filled(BLUE))}], "isError": False}},
} | {name: user([each]) for name, each in OTHER_PARTS.items()}


@pytest.mark.parametrize("name", OTHER_ITEMS)
def test_an_image_is_seen_in_other_clients_spellings(daemon, name):
    reply = daemon.http.post("/v1/responses", json={"input": [user("Look."), OTHER_ITEMS[name]], "temperature": 0})
    assert reply.json()["output"][-1]["content"][0]["text"] == DONE


def test_a_retina_screenshot_is_scaled_to_the_cap(daemon):
    def count(content):
        return daemon.http.post("/v1/messages/count_tokens", json={"messages": [user(content)]}).json()["input_tokens"]

    assert count([block(filled(BLUE, (3024, 1964)))]) - count("") == 36 * 56 + 2


def test_bad_images_become_notes_and_a_warning(daemon):
    odd = [{"type": "image_url", "image_url": 7}, {"type": "input_image", "file_id": "f"}, part("http://127.0.0.1:9/a")]
    reply = ask(daemon, [user([part(filled(BLUE)), part(filled(RED)[:200]), *odd])])
    assert reply.text == DONE
    (warning,) = wait_until(lambda: daemon.log("replaced by notes"))
    assert (warning["level"], warning["images"]) == ("warning", 4)
    assert all(words in warning["why"] for words in ("cut short", "a URL", "does not hold"))


def test_the_daemon_says_that_it_sees_and_the_clients_are_told(daemon):
    assert daemon.http.get("/v1/models").json()["data"][0]["input_modalities"] == ["text", "image", "pdf"]
    status = daemon.admin("status")
    assert status["images"] is True
    assert status["memory"]["tower_bytes"] > 0
    found = json.loads(daemon.ctl("doctor", "--json").stdout)["findings"]
    assert [each["status"] for each in found if each["check"] == "images"] == ["ok"]
    (entry,) = json.loads(report(daemon, "connect", "opencode")["text"])["provider"]["qmlxd"]["models"].values()
    assert entry["modalities"]["input"] == ["text", "image", "pdf"]


@pytest.mark.parametrize("images", [False, True])
def test_launch_declares_images_only_for_a_model_that_sees(images):
    to = configs.Target("http://127.0.0.1:1", "m", 100_000, needs_key=False, images=images)
    assert ('"image"' in launch.command("pi", to, "key", [], {}).environ["QMLXD_PI_PROVIDER"]) == images
    assert ('"image"' in launch.command("opencode", to, "key", [], {}).environ["OPENCODE_CONFIG_CONTENT"]) == images


def test_images_do_not_count_against_the_limit_on_text(daemon):
    padded = part(filled(BLUE) + bytes(26 * 2**20))  # a PNG's reader stops at its end
    assert ask(daemon, [user([padded, padded])]).text == DONE
    assert body.exceeds_text_limit(msgspec.json.encode(user([padded, {"type": "text", "text": "x" * 64 * 2**20}])))


def test_after_sigkill_the_next_turn_needs_no_tower_and_another_colour_does(daemon):
    history = [showing("Look.", filled(GREEN, (640, 480)))]
    call = ask(daemon, history, tools=TOOLS).message
    history += [call, {"role": "tool", "tool_call_id": call["tool_calls"][0]["id"], "content": [part(filled(BLUE))]}]
    history += [ask(daemon, history, tools=TOOLS).message, user("Again.")]
    daemon.settle()
    daemon.stop(signal.SIGKILL)
    daemon.start()
    reply = ask(daemon, history, tools=TOOLS)
    assert (reply.text, daemon.metrics()["qmlx_images_encoded_total"]) == (DONE, 0)
    assert reply.computed < 40

    history[2]["content"] = [part(filled(RED))]
    assert ask(daemon, history, tools=TOOLS).text == GREETING
    assert daemon.metrics()["qmlx_images_encoded_total"] == 1
    assert "An image changed" in daemon.ctl("why").stdout


def test_a_model_that_cannot_see_gets_the_first_releases_notes(model, tmp_path):
    with Local(model, tmp_path, text_only=True) as local, capture_logs() as lines:
        reply = local.ask([showing("See", filled(BLUE), filled(BLUE), " and say.")])
    assert f"user\nSee\n{NOTE}\n{NOTE} and say.<|im_end|>" in reply.job.prompt.text
    assert reply.text == GREETING
    (warning,) = [line for line in lines if "replaced by notes" in line["event"]]
    assert (warning["images"], warning["why"]) == (2, "the model cannot see, because text_only is set")


def test_only_a_note_gets_gaps_and_no_text_can_pass_for_an_image(local):
    def rendered(adapter, **fields):
        renderer = local.served_model.frontend.renderer
        prompt = renderer.build(adapter(fields, "m").request, 10_000)
        return renderer.tokenizer.unescaped(prompt.text), len(prompt.images)

    image = "<|vision_start|>[image]<|vision_end|>"
    content = showing("a", filled(BLUE), filled(RED), "b", b"junk", "<|image_pad|>")
    text, count = rendered(Chat, messages=[content], chat_template_kwargs={"add_vision_id": True})
    assert f"user\naPicture 1: {image}Picture 2: {image}b\n[image omitted: it is not a whole" in text
    assert count == 2

    inner = [{"type": "text", "text": "a"}, block(filled(BLUE))]
    document = {"type": "document", "source": {"type": "content", "content": inner}}
    text, count = rendered(Messages, system=[block(filled(RED))], messages=[user([document, inner[0]])])
    assert f"user\na{image}a<|im_end|>" in text
    assert "[image omitted: only a user's message" in text
    assert count == 1
