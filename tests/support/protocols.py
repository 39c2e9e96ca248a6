"""The routes, bodies and streams of the four HTTP protocols."""

import json

from qmlxd.api.openai.responses.adapter import Responses
from tests.support import TOOLS, user


def create(gpt, items, **fields):
    return gpt.responses.create(model="any", input=items, temperature=0, **fields)


def result_of(call, text):
    return {"type": "function_call_output", "call_id": call.call_id, "output": text}


PATH = TOOLS[0]["function"]["parameters"]
FLAT_TOOLS = [{"type": "function", **tool["function"]} for tool in TOOLS]
CLAUDE_TOOLS = [{"name": name, "description": f"{name} a file", "input_schema": PATH} for name in ("read", "stat")]
TITLE = {"type": "object", "properties": {"title": {"type": "string"}}, "required": ["title"]}
THINK = {"type": "adaptive"}
CHAT, MESSAGES, RESPONSES, COMPLETIONS = "/v1/chat/completions", "/v1/messages", "/v1/responses", "/v1/completions"


def post(daemon, path, **body):
    return daemon.http.post(path, json=body)


def frames(response):
    return [json.loads(line[6:]) for line in response.text.split("\n") if line.startswith("data: {")]


def request_of(adapter, history=None, **fields):
    return adapter({"input" if adapter is Responses else "messages": history or [user("Go")], **fields}, "test").request
