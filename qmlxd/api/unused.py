"""Logs what a request holds and we do not use, once for each name. Any thread that reads requests may call it.

That is any unknown field, an image's `detail` and `citations`, and what agents send with every turn and so cannot be
refused: hosted tools beside others, `context_management` edits, `task_budget` and a `namespace`'s description.
"""

import re
import threading
from collections.abc import Iterable
from typing import Any

import structlog

log = structlog.get_logger()
MAX_NAMES = 256  # of each kind
_NAME = re.compile(r"[\w.-]{1,80}", re.ASCII)

# Top-level fields that cannot change an answer. `tools/checks/sdk_fields.py` lists the nested ones.
HARMLESS = frozenset(
    {
        # Who asks, and how it is billed or routed.
        *("user", "safety_identifier", "metadata", "client_metadata", "access_programs", "billing_policy"),
        *("service_tier", "speed", "inference_geo", "storage_routing"),
        # How the vendor keeps, caches or transports it.
        *("store", "cache_control", "prompt_cache_retention", "diagnostics", "image", "stream_options"),
        # They govern what never happens here: background jobs, hosted calls, policy refusals and server timeouts.
        *("background_options", "max_tool_calls", "fallbacks", "fallback_credit_token", "server_timeout_minutes"),
    }
)


class NameLog:
    """Writes one line for each new name, up to MAX_NAMES. Its lock guards the names seen."""

    def __init__(self, event: str) -> None:
        self._event = event
        self._seen: set[str] = set()
        self._lock = threading.Lock()

    def record(self, names: Iterable[str]) -> None:
        with self._lock:
            for given in names:
                if len(self._seen) >= MAX_NAMES:
                    return
                name = given if _NAME.fullmatch(given) else "(not a name)"
                if name not in self._seen:
                    self._seen.add(name)
                    log.warning(self._event, name=name)


unknown_fields = NameLog("an unknown field is ignored")
invalid_fields = NameLog("a field with an invalid value is ignored")
left_out = NameLog("left out of the prompt")


def leave_out_context_edits(edits: Any) -> None:
    """Log the entries of a `context_management`. The model sees the whole conversation all the same."""
    if isinstance(edits, dict):
        edits = edits.get("edits")
    if isinstance(edits, list):
        left_out.record(f"context_management.{edit.get('type')}" for edit in edits if isinstance(edit, dict))
