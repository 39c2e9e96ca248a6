"""Asks a short-lived process the questions that need MLX or transformers, so that qmlxctl imports neither."""

import json
import subprocess
import sys
from contextlib import suppress
from pathlib import Path

from msgspec.structs import replace

from qmlxd.core.errors import UserError
from qmlxd.core.request import Json
from qmlxd.settings.settings import Settings

_OWN_ERROR = "qmlxd: "


class NotKnownError(UserError):
    """A check has reached no verdict, which says nothing against the model."""


def judge(what: str, folder: Path, chosen: Settings, config: str | None) -> Json:
    """Probe a model's folder. Raises UserError if the model is sure not to load, and else NotKnownError on failure."""
    try:
        answer = inspect(what, replace(chosen, model=str(folder.absolute())), config)
    except UserError as error:
        raise NotKnownError(str(error)) from error
    return unless_refused(answer, chosen.model)


def unless_refused(answer: Json, model: str) -> Json:
    """Return a probe's answer, or raise UserError if it says that the model cannot be loaded."""
    if "refusal" in answer:
        raise cannot_load(model, answer["refusal"])
    return answer


def cannot_load(model: str, reason: object) -> UserError:
    return UserError(f"{model} cannot be loaded: {reason}")


def inspect(what: str, chosen: Settings, config: str | None) -> Json:
    """Run one of `daemon/admin/probes.py`. Raises its UserError, or NotKnownError if it crashes."""
    # -P keeps the user's project off the module path.
    command = [sys.executable, "-P", "-m", "qmlxd", "serve", "--inspect", what, "--kv-precision", chosen.kv_precision]
    if chosen.max_context:
        command += ["--max-context", str(chosen.max_context)]
    if chosen.max_context_is_cap:
        command.append("--max-context-is-cap")
    command += ["--speculation", chosen.speculation, "--attention-window", str(chosen.attention_window)]
    command += [
        "--text-only" if chosen.text_only else "--no-text-only",
        f"--max-image-tokens={chosen.max_image_tokens}",
    ]
    command.append(f"--mtp-model={chosen.mtp_model}" if chosen.mtp_model else "--own-mtp")
    if config:
        command += ["--config", config]
    result = subprocess.run([*command, "--", chosen.model], capture_output=True, text=True, errors="replace")
    if not result.returncode:
        with suppress(ValueError, IndexError):
            return dict(json.loads(result.stdout.splitlines()[-1]))
    last_line = result.stderr.strip().rpartition("\n")[2]
    if last_line.startswith(_OWN_ERROR):
        raise UserError(last_line.removeprefix(_OWN_ERROR))
    raise NotKnownError(f"the check crashed ({last_line or f'status {result.returncode}'})")
