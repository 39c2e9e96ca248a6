"""An agent's conversation: on each of the three APIs, and with a daemon in this process."""

import copy
import json
from types import SimpleNamespace

from qmlxd.api.openai.chat import Chat as Adapter
from tests.prompt.continuation.conftest import RULES
from tests.support import prose, system, user

TEXT = {"type": "string"}
WRITE = {"path": TEXT, "text": TEXT, "append": {"type": "boolean", "default": False}}


def tool(name, description="", properties=None):
    schema = {"type": "object", "properties": properties or {"path": TEXT}}
    return {"name": name, "description": description or f"{name} a file", "parameters": schema}


def dated(day):
    return f"You are an agent.\nToday is {day}.\nBe brief.\n\n{RULES}"


def backwards(value):
    """With every object's keys in the opposite order."""
    if isinstance(value, dict):
        return {key: backwards(value[key]) for key in reversed(value)}
    return list(map(backwards, value)) if isinstance(value, list) else value


class Agent:
    def __init__(self, name):
        self.name = name
        self.system = dated("Monday")
        self.tools = [tool("read"), tool("write", properties=WRITE)]
        self.history = []

    def fork(self):
        return copy.deepcopy(self)


class OverHttp(Agent):
    def say(self, daemon, text):
        self.history.append(user(text))
        return self.send(daemon)

    def send(self, daemon):
        headers = {"X-Session-Id": self.name} if self.name else {}
        response = daemon.http.post(self.path, json=self.body() | {"temperature": 0}, headers=headers)
        assert response.status_code == 200, response.text
        why = daemon.admin("why", id=response.headers["x-request-id"])
        prompt, text = self.take(response.json())
        assert prompt == why["request"]["prompt_tokens"]
        return SimpleNamespace(prompt=prompt, text=text, computed=why["request"]["computed_tokens"], why=why)


class Chat(OverHttp):
    path = "/v1/chat/completions"

    def body(self):
        tools = [{"type": "function", "function": each} for each in self.tools]
        return {"messages": [system(self.system), *self.history], "tools": tools, "max_tokens": 400}

    def take(self, answer):
        self.history.append(message := answer["choices"][0]["message"])
        return answer["usage"]["prompt_tokens"], message["content"]

    def return_call(self, rewrite):
        (call,) = self.history[-1]["tool_calls"]
        call["function"]["arguments"] = json.dumps(rewrite(json.loads(call["function"]["arguments"])))
        self.history.append({"role": "tool", "tool_call_id": call["id"], "content": "CUE_DONE"})


class Messages(OverHttp):
    path = "/v1/messages"

    def body(self):
        tools = [
            {"name": t["name"], "description": t["description"], "input_schema": t["parameters"]} for t in self.tools
        ]
        thinking = {"type": "adaptive"}
        return {
            "system": self.system,
            "messages": self.history,
            "tools": tools,
            "max_tokens": 400,
            "thinking": thinking,
        }

    def take(self, answer):
        self.history.append({"role": "assistant", "content": answer["content"]})
        usage = answer["usage"]
        return usage["input_tokens"] + usage["cache_read_input_tokens"], answer["content"][-1].get("text")

    def return_call(self, rewrite):
        call = self.history[-1]["content"][-1]
        call["input"] = rewrite(call["input"])
        self.history.append(user([{"type": "tool_result", "tool_use_id": call["id"], "content": "CUE_DONE"}]))


class Responses(OverHttp):
    path = "/v1/responses"

    def body(self):
        tools = [{"type": "function", **each} for each in self.tools]
        return {"instructions": self.system, "input": self.history, "tools": tools, "max_output_tokens": 400}

    def take(self, answer):
        self.history += answer["output"]
        last = answer["output"][-1]
        return answer["usage"]["input_tokens"], last["content"][0]["text"] if last["type"] == "message" else None

    def return_call(self, rewrite):
        call = self.history[-1]
        call["arguments"] = json.dumps(rewrite(json.loads(call["arguments"])))
        self.history.append({"type": "function_call_output", "call_id": call["call_id"], "output": "CUE_DONE"})


class InProcess(Chat):
    def say(self, local, text, **fields):
        self.history.append(user(text))
        return self.send(local, **fields)

    def send(self, local, **fields):
        reply = local.ask(session=self.name, **self.body() | fields)
        reply.seen = local.served_model.frontend.renderer.tokenizer.decode(reply.job.prompt.tokens)
        reply.as_sent = self.as_sent(local, **fields)
        self.history.append(reply.message)
        return reply

    def as_sent(self, local, **fields):
        """The prompt that a daemon with an empty cache would make."""
        renderer = local.served_model.frontend.renderer
        prompt = renderer.build(Adapter(self.body() | fields, "").request, 10**6)
        return renderer.tokenizer.decode(prompt.tokens)


def under_way(agent, server, words=300, seed=1):
    """Take two turns. With the preamble they have about 900 tokens more than `words`."""
    agent.say(server, f"{prose(words, seed)} CUE_HELLO")
    agent.say(server, "Go on.")
    return agent
