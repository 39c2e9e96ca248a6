"""The command line of `qmlxd`. Values stay text here: settings.py checks them, wherever they come from."""

import argparse
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple, NoReturn, get_args

from qmlxd import __version__
from qmlxd.core.errors import UserError
from qmlxd.settings import settings

Inspection = Literal["estimate", "format", "plan", "restore"]


class _Ignored(NamedTuple):
    """A flag of qMLX that is accepted and has no effect, and the reason that is logged for it."""

    takes_value: bool
    why: str


# Each setting's placeholder and help. Without a placeholder, it is one of a few choices, or on or off.
_FLAGS = {
    "host": ("ADDRESS", "where to listen (127.0.0.1)"),
    "port": ("N", "the HTTP port (8095)"),
    "cache_dir": ("FOLDER", "where checkpoints are kept (the platform's cache folder)"),
    "cache_max_bytes": ("SIZE", "that folder's cap, such as '2 GiB'; 0 is none (half the disk's room, up to 100GiB)"),
    "kv_precision": ("", "how KV is stored on disk (native)"),
    "max_context": ("N", "the default model's context in tokens, and a cap on the others' (the largest that fits)"),
    "max_num_seqs": ("N", f"how many requests may decode in one pass, up to {settings.MAX_NUM_SEQS} (1)"),
    "api_key": ("KEY", "require this key; QMLXD_API_KEY keeps it out of `ps`"),
    "allow_origins": ("URLS", "web origins that may call the daemon, separated by commas (none)"),
    "served_model_name": ("NAME", "the model's name in replies (MODEL)"),
    "reasoning_history": ("", "keep earlier reasoning in the prompt, or do as the template does (keep)"),
    "keep_system_order": ("", "keep a conversation's first order of system blocks (on)"),
    "harness_changes": (
        "",
        "which changes of the system text or tools stay warm; append leaves removed text visible (safe)",
    ),
    "loop_guard": ("", "end chat text that repeats itself (on)"),
    "default_thinking": ("", "for requests that do not say (auto: the API's or the template's default)"),
    "default_temperature": ("X", "for requests that do not say (the model's, else its family's)"),
    "default_top_p": ("X", "likewise"),
    "default_top_k": ("N", "likewise"),
    "default_repetition_penalty": ("X", "likewise; 0 is off (the model's, else off)"),
    "speculation": ("", "draft tokens by lookup and with the model's prediction head, by lookup alone, or not (auto)"),
    "mtp_model": ("NAME", "a prediction head, as a folder or a hub name (MODEL's own, or its published one)"),
    "attention_window": ("N", "a reply attends only to the last N tokens, which changes answers; 0 is off (0)"),
    "text_only": ("", "leave the vision tower on disk, and swap each image for a note (off)"),
    "max_image_tokens": ("N", "scale larger images down to this many tokens (2048)"),
    "wired_limit": ("", "on a Mac, keep the model in wired memory (on)"),
    "idle_unload": ("TIME", "give the model's memory back after this long with no request; 0 is never (1h)"),
    "cluster": ("", "run as one rank of several machines, which split each tensor or the layers (off)"),
    "cluster_host": ("ADDRESS", "where the other ranks reach rank 0 (its address in the hostfile)"),
    "stall_seconds": ("S", "exit when the engine makes no progress for this long (300)"),
}
# qMLX's flags that have no meaning here.
QMLX_FLAGS = {
    "--enable-prefix-cache": _Ignored(takes_value=False, why="the cache is always on"),
    "--prefix-cache-index": _Ignored(takes_value=True, why="there is one index"),
    "--enable-disk-kv-restore": _Ignored(takes_value=False, why="restores are always on"),
    "--kv-disk-checkpoint-interval": _Ignored(takes_value=True, why="states are saved where a later prompt can land"),
}


@dataclass(frozen=True)
class Flags:
    """What `qmlxd serve` was given."""

    settings: dict[str, Any]  # for `settings.load`: every setting, as text, a bool, or None if it was not given
    config: str | None
    ignored: list[str]  # those of QMLX_FLAGS that were given
    warnings: list[str]  # for the log
    launchd: bool
    needs_key: bool  # it stands in the plist of a service that has a key
    inspect: Inspection | None  # a question from `qmlxctl doctor`, in place of serving
    own_mtp: bool  # with `inspect`: ignore `mtp_model`, which was set for another model
    max_context_is_cap: bool  # with `inspect`: `max_context` was set for another model, so it is only a cap


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        """Raise instead of exiting with status 2, which launchd would answer with a restart."""
        raise UserError(f"{message} (see `qmlxd serve --help`)")


def parse(arguments: Sequence[str]) -> Flags:
    """Parse the arguments of `qmlxd`. `--help` and `--version` print, and then raise SystemExit."""
    parser = _Parser(prog="qmlxd", description="Serve many coding agents from one local model.")
    parser.add_argument("--version", action="version", version=f"qmlxd {__version__}")
    serve = parser.add_subparsers(dest="command", required=True).add_parser(
        "serve",
        help="start the daemon",
        usage="qmlxd serve [MODEL] [options]",
        description="Each flag can also be a QMLXD_* variable or a line of the config file. Defaults are in brackets.",
        allow_abbrev=False,
    )
    _add_serve_arguments(serve)
    given = vars(parser.parse_args(arguments))
    given["max_num_seqs"], warnings = _usable_max_num_seqs(given["max_num_seqs"], given["launchd"])
    return Flags(
        settings={name: given[name] for name in ("model", *_FLAGS)},
        config=given["config"],
        ignored=[flag for flag in QMLX_FLAGS if given[flag]],
        warnings=warnings,
        launchd=given["launchd"],
        needs_key=given["needs_key"],
        inspect=given["inspect"],
        own_mtp=given["own_mtp"],
        max_context_is_cap=given["max_context_is_cap"],
    )


def _usable_max_num_seqs(text: str | None, launchd: bool) -> tuple[str | None, list[str]]:
    """Return the flag's value, and a warning if it was replaced.

    qMLX's command lines and older plists carry values from when it had no effect, such as 256, and must still start.
    """
    if text is None:
        return None, []
    try:
        number = int(text)
    except ValueError:
        number = 0
    if number > settings.MAX_NUM_SEQS:
        return str(settings.MAX_NUM_SEQS), [f"--max-num-seqs {number} is lowered to its limit, {settings.MAX_NUM_SEQS}"]
    if number < 1 and launchd:
        return None, [f"--max-num-seqs {text!r} is ignored: choose a whole number from 1 to {settings.MAX_NUM_SEQS}"]
    return text, []


def _add_serve_arguments(serve: argparse.ArgumentParser) -> None:
    serve.add_argument("model", nargs="?", metavar="MODEL", help=f"a folder or a hub name ({settings.DEFAULT_MODEL})")
    serve.add_argument("--config", metavar="FILE", help="a TOML file of settings (config.toml in the config folder)")
    for name, (placeholder, text) in _FLAGS.items():
        if metavar := placeholder or "|".join(settings.choices(name)):
            serve.add_argument(settings.flag_of(name), metavar=metavar, help=text)
        else:
            serve.add_argument(settings.flag_of(name), action=argparse.BooleanOptionalAction, help=text)

    # qMLX's flags.
    serve.add_argument("--no-mllm", dest="text_only", action="store_const", const=True, help=argparse.SUPPRESS)
    for flag, ignored in QMLX_FLAGS.items():
        serve.add_argument(
            flag, dest=flag, action="store" if ignored.takes_value else "store_true", help=argparse.SUPPRESS
        )

    # Only qmlxctl passes these.
    serve.add_argument("--inspect", choices=get_args(Inspection), help=argparse.SUPPRESS)
    for flag in ("--launchd", "--needs-key", "--own-mtp", "--max-context-is-cap"):
        serve.add_argument(flag, action="store_true", help=argparse.SUPPRESS)
