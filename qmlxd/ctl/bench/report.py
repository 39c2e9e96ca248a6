"""A benchmark's results, as `--json` prints them. None is a figure that could not be measured.

They are meant to be published, so no field holds a path, a name, an address or a server's own words.
"""

import os
import platform
import subprocess
from contextlib import suppress
from pathlib import Path
from typing import Literal

import psutil
from msgspec import Struct

Skip = Literal["no time", "too long", "limit unknown", "no disk room", "refused", "no checkpoints", "no packing"]
Ending = Literal["finished", "interrupted", "failed"]


class Machine(Struct):
    chip: str
    cores: int | None
    memory_bytes: int
    system: str


class Model(Struct):
    """The daemon's model, and the settings that bear on its speed."""

    architecture: str | None
    layers: int | None
    bits: int | None
    dtype: str
    weight_bytes: int
    context: int
    device: str
    cluster: str | None
    drafts: list[str]
    draft_costs_measured: bool
    checkpoints: bool
    kv_precision: str
    attention_window: int | None
    max_num_seqs: int
    can_pack: bool  # several requests can share a pass


class TurnResult(Struct):
    """A turn that adds a few tokens to a conversation: the median of its samples."""

    first_token_seconds: float
    computed_tokens: int | None
    page_cache_share: float | None = None  # of the checkpoints' files, just before it


class ContextResult(Struct):
    context: int
    skipped: Skip | None = None
    prompt_tokens: int | None = None
    cold_first_token_seconds: float | None = None
    prefill_tokens_per_second: float | None = None
    decode_tokens_per_second: float | None = None
    plain_decode_tokens_per_second: float | None = None  # with no drafts
    warm_turn: TurnResult | None = None
    switch: TurnResult | None = None  # after another conversation's turn
    cold_switch: TurnResult | None = None  # the same, once the system has been asked to drop the files' pages
    switch_skipped: Skip | None = None


class EditResult(Struct):
    skipped: Skip | None = None
    tokens_per_second: float | None = None
    plain_tokens_per_second: float | None = None
    draft_gain: float | None = None


class AgentsResult(Struct):
    """The agents' turns, once each has been given its context."""

    context: int
    skipped: Skip | None = None
    turns: int | None = None
    wall_seconds: float | None = None
    median_first_token_seconds: float | None = None
    slowest_first_token_seconds: float | None = None
    prompt_tokens: int | None = None
    computed_tokens: int | None = None
    generated_tokens: int | None = None


class StreamRate(Struct):
    streams: int  # at once
    tokens_per_second: float | None = None  # of all of them
    each_tokens_per_second: float | None = None  # the median


class StreamsResult(Struct):
    context: int
    reply_tokens: int
    skipped: Skip | None = None
    rates: list[StreamRate] = []
    recommended_max_num_seqs: int | None = None  # only for the daemon


class Memory(Struct):
    peak_bytes: int  # of MLX's arrays, during the run
    planned_bytes: int  # for conversations of up to `context` tokens
    working_set_bytes: int
    context: int


class RestoreCheck(Struct):
    result: Literal["exact", "quantized", "differs", "failed", "skipped"]
    skipped: Skip | None = None
    largest_difference: float | None = None  # of the top logprobs
    drafts_within_rounding: bool | None = None


class Report(Struct, kw_only=True):
    server: Literal["qmlxd", "url"]
    quick: bool
    ending: Ending = "finished"
    seconds: float = 0
    machine: Machine | None  # None for a server elsewhere
    versions: dict[str, str]
    model: Model | None
    contexts: list[ContextResult] = []
    edit: EditResult | None = None
    streams: StreamsResult | None = None
    agents: AgentsResult | None = None
    memory: Memory | None = None
    restore_check: RestoreCheck | None = None
    other_requests: int | None = None  # that the daemon served meanwhile
    short_replies: int = 0  # that ended before their `max_tokens`
    refused_fields: list[str] = []


def this_machine() -> Machine:
    system = f"macOS {platform.mac_ver()[0]}" if platform.system() == "Darwin" else platform.system()
    return Machine(_chip() or platform.machine(), os.cpu_count(), psutil.virtual_memory().total, system)


def _chip() -> str | None:
    with suppress(OSError):
        if platform.system() == "Darwin":
            command = ["/usr/sbin/sysctl", "-n", "machdep.cpu.brand_string"]
            return subprocess.run(command, capture_output=True, text=True).stdout.strip()
        for line in Path("/proc/cpuinfo").read_text().splitlines():
            if line.startswith("model name"):
                return line.partition(":")[2].strip()
    return None
