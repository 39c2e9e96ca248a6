"""Set-up that points each agent at a daemon."""

import json
import shlex
from typing import NamedTuple

from qmlxd.ctl.client import Json

CLIENTS = ("claude-code", "codex", "opencode", "pi")


class Target(NamedTuple):
    url: str
    model: str
    context: int
    needs_key: bool


def target(status: Json) -> Target:
    host: str = {"0.0.0.0": "127.0.0.1", "::": "::1"}.get(status["host"]) or status["host"]
    host = f"[{host}]" if ":" in host else host
    return Target(f"http://{host}:{status['port']}", status["model"], status["context"], status["api_key"])


def setup(client: str, to: Target) -> Json:
    """`text` goes into `file`, or into a shell when there is none. The key itself is never printed."""
    output, base = min(32_000, to.context // 4), f"{to.url}/v1"
    if client == "claude-code":
        names = ("ANTHROPIC_MODEL", *(f"ANTHROPIC_DEFAULT_{size}_MODEL" for size in ("HAIKU", "SONNET", "OPUS")))
        values = {"ANTHROPIC_BASE_URL": to.url, "ANTHROPIC_API_KEY": "none"} | dict.fromkeys(names, to.model)
        values["CLAUDE_CODE_MAX_CONTEXT_TOKENS"] = str(to.context)
        quoted = {name: shlex.quote(value) for name, value in values.items()}
        quoted |= {"ANTHROPIC_API_KEY": '"${QMLXD_API_KEY:-$QMLX_API_KEY}"'} if to.needs_key else {}
        file, run, text = None, "claude", "\n".join(f"export {name}={value}" for name, value in quoted.items())
    elif client == "codex":
        lines = [
            f"model = {json.dumps(to.model, ensure_ascii=False)}",
            'model_provider = "qmlxd"',
            f"model_context_window = {to.context}",
            "",
            "[model_providers.qmlxd]",
            'name = "qmlxd"',
            f"base_url = {json.dumps(base)}",
            'wire_api = "responses"',
            *(['env_key = "QMLXD_API_KEY"'] if to.needs_key else []),
        ]
        file, run, text = "~/.codex/config.toml", "codex", "\n".join(lines)
    elif client == "opencode":
        model: Json = {"reasoning": True, "tool_call": True, "limit": {"context": to.context, "output": output}}
        options = {"baseURL": base, "apiKey": "{env:QMLXD_API_KEY}" if to.needs_key else "none"}
        provider: Json = {"npm": "@ai-sdk/openai-compatible", "options": options, "models": {to.model: model}}
        file, run = "~/.config/opencode/opencode.json", "opencode"
        text = json.dumps({"model": f"qmlxd/{to.model}", "provider": {"qmlxd": provider}}, indent=2)
    else:
        model = {"id": to.model, "reasoning": True, "contextWindow": to.context, "maxTokens": output}
        provider = {
            "baseUrl": base,
            "api": "openai-completions",
            # A command, because pi before 0.77 sends "$NAME" as it stands, and npm picks such a pi on Node 20.
            "apiKey": "!printenv QMLXD_API_KEY" if to.needs_key else "none",
        }
        provider |= {"compat": {"sendSessionAffinityHeaders": True}, "models": [model]}
        file, run = "~/.pi/agent/models.json", f"pi --provider qmlxd --model {shlex.quote(to.model)}"
        text = json.dumps({"providers": {"qmlxd": provider}}, indent=2)
    return {"client": client, "file": file, "text": text, "run": run, **to._asdict()}
