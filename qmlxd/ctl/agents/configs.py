"""The agent clients, and the set-up that points each at a daemon.

Each gets the daemon's host in `NO_PROXY`, or loopback requests would go to the user's proxy.

- Claude Code: `ANTHROPIC_*` variables, which override another provider in its settings, and three flags. A context size
  in its settings wins.
- Codex: `-c` overrides. `model_catalog_json` and `model_instructions_file` replace our catalog and instructions. Its
  interactive program will not resume another provider's thread.
- opencode: `OPENCODE_CONFIG_CONTENT`, merged with the user's. An agent that names another provider cannot run.
- pi: `--provider`, `--model`, and an extension that adds the provider.
- aider: three model flags, and two files in the state folder, which replace any that the user's `env-file` and
  `model-metadata-file` name. It takes a PDF with `--read`, and with `/add` only if the model sees. Its edit format and
  its temperature of 0 are its own defaults.
- Qwen Code: a system settings file in the state folder. It includes the machine's own, which must be JSON without
  comments, and lifts the limit of 15 minutes on a reply.
"""

import json
import shlex
from collections.abc import Mapping
from typing import NamedTuple
from urllib.parse import urlsplit

from qmlxd.core.errors import UserError
from qmlxd.core.monitoring.status import Status
from qmlxd.core.request import Json
from qmlxd.ctl import interpreter
from qmlxd.ctl.agents import codex_catalog, state_files

KEY_VARIABLE = "QMLXD_API_KEY"
NO_KEY = "none"  # the clients insist on one


class Agent(NamedTuple):
    title: str
    program: str
    install: str  # the command
    min_context: int  # its own opening, the room that it keeps free before it compacts, and a few turns


CLIENTS = {
    "claude-code": Agent("Claude Code", "claude", "npm install -g @anthropic-ai/claude-code", 64_000),
    "codex": Agent("Codex", "codex", "npm install -g @openai/codex", 32_000),
    "opencode": Agent("opencode", "opencode", "npm install -g opencode-ai", 32_000),
    "pi": Agent("pi", "pi", "npm install -g @earendil-works/pi-coding-agent", 24_000),
    "aider": Agent("aider", "aider", "uv tool install --python 3.12 aider-chat", 16_000),
    "qwen-code": Agent("Qwen Code", "qwen", "npm install -g @qwen-code/qwen-code", 64_000),
}
_ALIASES = {"claude": "claude-code", "claude code": "claude-code", "qwen": "qwen-code", "qwen code": "qwen-code"}

_CLAUDE_MODELS = (
    "ANTHROPIC_MODEL",
    "ANTHROPIC_DEFAULT_HAIKU_MODEL",
    "ANTHROPIC_DEFAULT_SONNET_MODEL",
    "ANTHROPIC_DEFAULT_OPUS_MODEL",
    "ANTHROPIC_DEFAULT_FABLE_MODEL",
)
# Inherited from the shell, each of these would give Claude Code another login, address or model than ours.
CLAUDE_UNSET = (
    "ANTHROPIC_API_KEY",
    "ANTHROPIC_SMALL_FAST_MODEL",
    "ANTHROPIC_UNIX_SOCKET",
    "CLAUDE_CODE_OAUTH_TOKEN",
    "CLAUDE_CODE_SUBAGENT_MODEL",
    "CLAUDE_CODE_USE_ANTHROPIC_AWS",
    "CLAUDE_CODE_USE_ANTHROPIC_GOOGLE_CLOUD",
    "CLAUDE_CODE_USE_BEDROCK",
    "CLAUDE_CODE_USE_FOUNDRY",
    "CLAUDE_CODE_USE_GATEWAY",
    "CLAUDE_CODE_USE_MANTLE",
    "CLAUDE_CODE_USE_VERTEX",
)
_QWEN_TIMEOUT_MS = 3_600_000  # its own two minutes are less than a long prefill takes
_PROXIES = ("http_proxy", "all_proxy", "https_proxy")
_LOOPBACK_OF_WILDCARD = {"0.0.0.0": "127.0.0.1", "::": "::1"}


class Target(NamedTuple):
    """The daemon and the model that an agent is pointed at."""

    url: str
    model: str
    context: int
    needs_key: bool
    images: bool = False

    @property
    def modalities(self) -> list[str]:
        """The kinds of input apart from PDFs, which every model takes and which Codex and pi have no word for."""
        return ["text", "image"] if self.images else ["text"]

    @property
    def base_url(self) -> str:
        """The URL as OpenAI's clients want it."""
        return f"{self.url}/v1"

    @property
    def output_limit(self) -> int:
        return min(32_000, self.context // 4)


def client_named(name: str) -> str:
    name = _ALIASES.get(name.lower(), name.lower())
    if name not in CLIENTS:
        raise UserError(f"unknown client {name!r}; choose one of {', '.join(CLIENTS)}")
    return name


def url_of(host: str, port: int) -> str:
    """Return the URL at which this machine reaches a daemon that listens on `host`."""
    host = host.strip("[]")
    host = _LOOPBACK_OF_WILDCARD.get(host, host)
    return f"http://[{host}]:{port}" if ":" in host else f"http://{host}:{port}"


def target_of(status: Status) -> Target:
    """Describe a daemon that is ready."""
    assert status.context is not None
    return Target(url_of(status.host, status.port), status.model, status.context, status.api_key, bool(status.images))


def warnings(client: str, status: Status) -> list[str]:
    """Say what makes the served model unfit for this agent."""
    agent = CLIENTS[client]
    context = target_of(status).context
    found = []
    if status.tools is False:
        found.append(
            f"{status.model} has no tool format, so {agent.title} cannot read files or run commands with it; "
            "serve a model that has one, such as Qwen3.5"
        )
    if context < agent.min_context:
        found.append(
            f"a context of {context:,} tokens is too small for {agent.title}, which needs about "
            f"{agent.min_context:,}; raise max_context, or serve a model that leaves room for more"
        )
    return found


def no_proxy_variables(url: str, environ: Mapping[str, str]) -> dict[str, str]:
    """Add the daemon's host to NO_PROXY. Without it, the agents send even a request for loopback to a proxy."""
    host = urlsplit(url).hostname or ""
    variables = {}
    for name in ("NO_PROXY", "no_proxy"):
        listed = environ.get(name) or environ.get(name.swapcase(), "")
        hosts = [entry.strip() for entry in listed.split(",") if entry.strip()]
        if host not in hosts and hosts != ["*"]:
            hosts.append(host)
        variables[name] = ",".join(hosts)
    return variables


def claude_address(url: str, key: str) -> dict[str, str]:
    return {
        "ANTHROPIC_BASE_URL": url,
        # Not ANTHROPIC_API_KEY, which the interactive program takes for no login.
        "ANTHROPIC_AUTH_TOKEN": key,
        # Without this, an address, a key or a provider in its settings files would win over ours.
        "CLAUDE_CODE_PROVIDER_MANAGED_BY_HOST": "1",
    }


def claude_variables(target: Target, key: str) -> dict[str, str]:
    variables = claude_address(target.url, key) | dict.fromkeys(_CLAUDE_MODELS, target.model)
    variables["CLAUDE_CODE_MAX_CONTEXT_TOKENS"] = str(target.context)
    return variables


def codex_settings(target: Target) -> dict[str, str]:
    """Write the model's catalog, and return Codex's top-level settings. Values are in TOML."""
    catalog = codex_catalog.write(target.model, target.context, target.modalities)
    return {
        "model": _quoted(target.model),
        "model_provider": '"qmlxd"',
        "model_context_window": str(target.context),
        "model_catalog_json": _quoted(str(catalog)),
        "web_search": '"disabled"',  # it is a hosted tool
    }


def codex_provider(target: Target, with_key: bool) -> dict[str, str]:
    """Return Codex's table for our provider. Values are in TOML."""
    provider = {"name": '"qmlxd"', "base_url": _quoted(target.base_url), "wire_api": '"responses"'}
    if with_key:
        provider["env_key"] = _quoted(KEY_VARIABLE)
    return provider


def _quoted(text: str) -> str:
    """Quote a string for TOML or YAML, which have no escapes for surrogate pairs."""
    return json.dumps(text, ensure_ascii=False)


def opencode_config(target: Target, key: str) -> Json:
    model = {"reasoning": True, "tool_call": True, "limit": {"context": target.context, "output": target.output_limit}}
    model |= {"attachment": True, "modalities": {"input": [*target.modalities, "pdf"], "output": ["text"]}}
    provider = {
        "npm": "@ai-sdk/openai-compatible",
        "options": {"baseURL": target.base_url, "apiKey": key},
        "models": {target.model: model},
    }
    return {"model": f"qmlxd/{target.model}", "provider": {"qmlxd": provider}}


def pi_provider(target: Target, key: str) -> Json:
    limits = {"contextWindow": target.context, "maxTokens": target.output_limit}
    return {
        "baseUrl": target.base_url,
        "api": "openai-completions",
        "apiKey": key,
        "compat": {"sendSessionAffinityHeaders": True},
        "models": [{"id": target.model, "reasoning": True, "input": target.modalities, **limits}],
    }


def aider_settings(target: Target) -> dict[str, str]:
    """Write the model's metadata and the daemon's address, and return aider's settings by their flags' names."""
    model = f"openai/{target.model}"
    metadata = {
        "litellm_provider": "openai",
        "mode": "chat",
        "max_input_tokens": target.context,
        "max_output_tokens": target.output_limit,
        "input_cost_per_token": 0,
        "output_cost_per_token": 0,
        "supports_vision": target.images,
        "supports_pdf_input": True,
    }
    # A .env file outranks the environment, and this one is read last. AIDER_* outranks .aider.conf.yml.
    variables = [
        f"AIDER_OPENAI_API_BASE={target.base_url}",
        f"OPENAI_BASE_URL={target.base_url}",  # LiteLLM prefers it to aider's own
        f"AIDER_OPENAI_API_KEY=${{{KEY_VARIABLE}:-{NO_KEY}}}",
    ]
    metadata_file = state_files.write("aider", f"{target.url} {model}", ".json", json.dumps({model: metadata}))
    env_file = state_files.write("aider", target.url, ".env", "\n".join([*variables, ""]))
    models = dict.fromkeys(("model", "weak-model", "editor-model"), model)
    return models | {"model-metadata-file": str(metadata_file), "env-file": str(env_file)}


def qwen_settings(target: Target) -> Json:
    """Return Qwen Code's settings. They read the key from its variable."""
    generation = {
        "contextWindowSize": target.context,
        "modalities": {"image": target.images, "pdf": True},
        "timeout": _QWEN_TIMEOUT_MS,
    }
    model = {"id": target.model, "baseUrl": target.base_url, "envKey": KEY_VARIABLE, "generationConfig": generation}
    # The real environment outranks these. Qwen Code ends any stream after 15 minutes, even a live one.
    variables = {"QWEN_STREAM_MAX_LIFETIME_MS": "0"}
    if not target.needs_key:
        variables[KEY_VARIABLE] = NO_KEY
    return {
        "$version": 4,  # or it rewrites the file
        "security": {"auth": {"selectedType": "openai"}},
        "model": {"name": target.model, "baseUrl": target.base_url},
        "modelProviders": {"openai": [model]},
        "env": variables,
    }


def _shell_lines(variables: dict[str, str], url: str, environ: Mapping[str, str], needs_key: bool) -> list[str]:
    if any(name.lower() in _PROXIES for name in environ):
        variables = variables | no_proxy_variables(url, environ)
    quoted = {name: shlex.quote(value) for name, value in variables.items()}
    if needs_key:
        quoted["ANTHROPIC_AUTH_TOKEN"] = '"${QMLXD_API_KEY:-${QMLX_API_KEY:-none}}"'
    exports = [f"export {name}={value}" for name, value in quoted.items()]
    return [f"unset {' '.join(CLAUDE_UNSET)}", *exports]


def _claude_function() -> str:
    """Return a line that makes the shell's `claude` take the flags that `launch` gives it."""
    python = shlex.quote(interpreter.lasting_path())
    # -P keeps the user's project off the module path.
    with_flags = f'{python} -P -m qmlxd.ctl.agents.claude_code "$@"'
    body = f'{{ if [ -x {python} ]; then {with_flags}; else command claude "$@"; fi; }}'
    # An alias would be expanded in `claude()`, and dash has no `function`.
    opening = "$(alias claude >/dev/null 2>&1 && echo 'function claude' || echo 'claude()')"
    return f'eval "{opening}" {shlex.quote(body)}'


def failed_shell_setup(url: str, environ: Mapping[str, str]) -> str:
    """Return shell lines for an `eval` that got no set-up. They fail too, and keep Claude Code off the cloud."""
    lines = _shell_lines(claude_address(url, NO_KEY), url, environ, needs_key=False)
    return "\n".join([*lines, "false"])


def setup(client: str, target: Target, environ: Mapping[str, str]) -> Json:
    """Build what `connect` prints. `text` goes into `file`, or a shell if there is none. It never holds the key."""
    run = CLIENTS[client].program
    if client == "claude-code":
        file = None
        lines = _shell_lines(claude_variables(target, NO_KEY), target.url, environ, target.needs_key)
        text = "\n".join([*lines, _claude_function()])
    elif client == "codex":
        file = "~/.codex/config.toml"
        top = [f"{name} = {value}" for name, value in codex_settings(target).items()]
        table = [f"{name} = {value}" for name, value in codex_provider(target, target.needs_key).items()]
        text = "\n".join([*top, "", "[model_providers.qmlxd]", *table])
    elif client == "opencode":
        file = "~/.config/opencode/opencode.json"
        key = f"{{env:{KEY_VARIABLE}}}" if target.needs_key else NO_KEY
        text = json.dumps(opencode_config(target, key), indent=2)
    elif client == "aider":
        file = "~/.aider.conf.yml"
        text = "\n".join(f"{name}: {_quoted(value)}" for name, value in aider_settings(target).items())
    elif client == "qwen-code":
        file = "~/.qwen/settings.json"
        text = json.dumps(qwen_settings(target), indent=2)
    else:
        file = "~/.pi/agent/models.json"
        # A command, because pi before 0.77 sends "$NAME" as it stands, and npm picks such a pi on Node 20.
        key = f"!printenv {KEY_VARIABLE}" if target.needs_key else NO_KEY
        text = json.dumps({"providers": {"qmlxd": pi_provider(target, key)}}, indent=2)
        run += f" --provider qmlxd --model {shlex.quote(target.model)}"
    return {"client": client, "file": file, "text": text, "run": run, **target._asdict()}
