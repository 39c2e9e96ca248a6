"""Build the command that runs an agent client against the daemon.

Our settings travel in the client's variables and arguments, on top of the user's own, so none of its files is edited.
The key travels only in variables: arguments show in `ps`.
"""

import json
import shutil
import sys
from collections.abc import Mapping
from pathlib import Path
from typing import NamedTuple

from qmlxd.core.errors import UserError
from qmlxd.core.request import Json
from qmlxd.ctl.agents import claude_code, configs, state_files
from qmlxd.ctl.agents.configs import KEY_VARIABLE, Target

# A user's config may give each of opencode's own agents a model of another provider.
_OPENCODE_AGENTS = ("build", "plan", "general", "explore", "title", "summary", "compaction")
# pi knows these only as its first argument. Behind ours they would be a prompt, and none of them needs a model.
_PI_COMMANDS = ("install", "remove", "uninstall", "update", "list", "config", "auth", "mcp")
# A user's settings may give each of these to a model of another provider. Empty, they mean the main model.
_QWEN_SIDE_MODELS = ("fastModel", "advisorModel", "visionModel", "compactionModel", "modelFallbacks")
_QWEN_SYSTEM_FOLDER = Path("/Library/Application Support/QwenCode" if sys.platform == "darwin" else "/etc/qwen-code")


class AgentCommand(NamedTuple):
    arguments: list[str]
    environ: dict[str, str]


def find_program(client: str) -> str:
    agent = configs.CLIENTS[client]
    program = shutil.which(agent.program)
    if not program:
        raise UserError(
            f"{agent.title} is not installed: `{agent.program}` is not on your PATH. Install it with `{agent.install}`"
        )
    return program


def command(client: str, target: Target, key: str, arguments: list[str], inherited: Mapping[str, str]) -> AgentCommand:
    """Build an agent's arguments and variables. The user's arguments come last, so they win over ours."""
    environ = dict(inherited) | configs.no_proxy_variables(target.url, inherited)
    ours = _SET_UPS[client](target, key, environ)
    if client == "pi" and arguments and arguments[0] in _PI_COMMANDS:
        return AgentCommand(arguments, environ)
    if client == "claude-code":
        arguments = claude_code.with_defaults(arguments, environ, Path.cwd())
    return AgentCommand([*ours.arguments, *arguments], ours.environ)


def _claude_code(target: Target, key: str, environ: dict[str, str]) -> AgentCommand:
    kept = {name: value for name, value in environ.items() if name not in configs.CLAUDE_UNSET}
    return AgentCommand([], kept | configs.claude_variables(target, key))


def _codex(target: Target, key: str, environ: dict[str, str]) -> AgentCommand:
    settings = configs.codex_settings(target)
    # Always with a key, or the `env_key` of an earlier `connect` in the user's config would be asked for.
    for name, value in configs.codex_provider(target, with_key=True).items():
        settings[f"model_providers.qmlxd.{name}"] = value
    arguments = []
    for name, value in settings.items():
        arguments += ["-c", f"{name}={value}"]
    return AgentCommand(arguments, environ | {KEY_VARIABLE: key})


def _opencode(target: Target, key: str, environ: dict[str, str]) -> AgentCommand:
    """Pass our config in OPENCODE_CONFIG_CONTENT, which opencode lays over the user's and the project's files."""
    ours = configs.opencode_config(target, key)
    ours["small_model"] = ours["model"]
    ours["agent"] = {name: {"model": ours["model"]} for name in _OPENCODE_AGENTS}
    # Whatever else names another provider, such as an old session, then fails instead of calling it.
    ours["enabled_providers"] = ["qmlxd"]
    ours["disabled_providers"] = []
    try:
        theirs = dict(json.loads(environ.get("OPENCODE_CONFIG_CONTENT") or "{}"))
    except (ValueError, TypeError) as error:
        raise UserError(f"cannot add to OPENCODE_CONFIG_CONTENT, which is no plain JSON object: {error}") from error
    return AgentCommand([], environ | {"OPENCODE_CONFIG_CONTENT": json.dumps(_deep_merge(theirs, ours))})


def _deep_merge(lower: Json, upper: Json) -> Json:
    merged = dict(lower)
    for name, value in upper.items():
        below = merged.get(name)
        if isinstance(value, dict) and isinstance(below, dict):
            merged[name] = _deep_merge(below, value)
        else:
            merged[name] = value
    return merged


def _pi(target: Target, key: str, environ: dict[str, str]) -> AgentCommand:
    """Pass our provider through an extension. pi's only other source is a file in the user's folder."""
    provider = configs.pi_provider(target, f"!printenv {KEY_VARIABLE}")
    # An extension's models get none of the defaults that those in models.json do.
    free = dict.fromkeys(("input", "output", "cacheRead", "cacheWrite"), 0)
    compat = provider.pop("compat")
    provider["models"][0] |= {"name": target.model, "cost": free, "compat": compat}
    extension = Path(__file__).with_name("pi_extension.js")
    arguments = ["--extension", str(extension), "--provider", "qmlxd", "--model", target.model]
    return AgentCommand(arguments, environ | {KEY_VARIABLE: key, "QMLXD_PI_PROVIDER": json.dumps(provider)})


def _aider(target: Target, key: str, environ: dict[str, str]) -> AgentCommand:
    arguments = [f"--{name}={value}" for name, value in configs.aider_settings(target).items()]
    return AgentCommand(arguments, environ | {KEY_VARIABLE: key})


def _qwen_code(target: Target, key: str, environ: dict[str, str]) -> AgentCommand:
    """Pass our settings as the system's, which outrank the user's and the project's. No flag gives a context size.

    An administrator's own system settings stay in force under ours.
    """
    system_file = Path(environ.get("QWEN_CODE_SYSTEM_SETTINGS_PATH") or _QWEN_SYSTEM_FOLDER / "settings.json")
    try:
        theirs = dict(json.loads(system_file.read_text("utf-8-sig"))) if system_file.exists() else {}
    except (OSError, ValueError, TypeError) as error:
        raise UserError(
            f"cannot add to {system_file}, which cannot be read as a plain JSON object: {error}. "
            "Use `qmlxctl connect qwen-code`"
        ) from error
    ours = configs.qwen_settings(target) | dict.fromkeys(_QWEN_SIDE_MODELS, "")
    text = json.dumps(_deep_merge(theirs, ours), indent=2)
    file = state_files.write("qwen-code", f"{target.url} {target.model} {system_file}", ".json", text)
    # It looks for the system's defaults beside the settings.
    defaults = environ.get("QWEN_CODE_SYSTEM_DEFAULTS_PATH") or str(system_file.with_name("system-defaults.json"))
    files = {"QWEN_CODE_SYSTEM_SETTINGS_PATH": str(file), "QWEN_CODE_SYSTEM_DEFAULTS_PATH": defaults}
    return AgentCommand([], environ | files | {KEY_VARIABLE: key})


_SET_UPS = {
    "claude-code": _claude_code,
    "codex": _codex,
    "opencode": _opencode,
    "pi": _pi,
    "aider": _aider,
    "qwen-code": _qwen_code,
}
