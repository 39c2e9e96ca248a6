"""Runs a benchmark: takes each step that fits the model, the disk and the time that is left.

The steps' sizes are fixed, so two runs agree on those that both took. A step is skipped if it is predicted to pass the
time limit, and cut off if it does.
"""

import math
import time
from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import msgspec

from qmlxd import __version__
from qmlxd.ctl.bench import steps, streams, workload
from qmlxd.ctl.bench.chat import OutOfTimeError, RefusedError
from qmlxd.ctl.bench.progress import StepMeter
from qmlxd.ctl.bench.report import (
    AgentsResult,
    ContextResult,
    EditResult,
    Memory,
    Report,
    RestoreCheck,
    Skip,
    StreamsResult,
    this_machine,
)
from qmlxd.ctl.bench.servers import Server
from qmlxd.ctl.bench.workload import NUM_AGENTS
from qmlxd.ctl.output import warn

_MARGIN = 1.15  # on a predicted time
_AGENTS_SHARE = 1 / 5  # of the time limit, which the longer contexts leave to them
_STREAMS_SHARE = 1 / 5  # of the time limit, beyond which they take a smaller size
_MAX_UNKNOWN_CONTEXT = 30_000  # a server that states no limit may take a prompt that exhausts the machine's memory
_MAX_UNSAVED_CONTEXT = 8_000  # a job that cannot be saved cannot be preempted, so users would wait for all of it
_CHECK_TOKENS = 300


class PinnedSizes(NamedTuple):
    """Sizes that the user has chosen. With them a run has no time limit."""

    contexts: list[int]
    agent_context: int


class Benchmark:
    """One run. `report` holds what has been measured, also if `run` raises."""

    def __init__(self, server: Server, quick: bool, pinned: PinnedSizes | None, meter: StepMeter) -> None:
        self._server = server
        self._daemon = server.daemon
        self._mode = workload.QUICK if quick else workload.FULL
        self._pinned = pinned
        self._meter = meter
        self._steps = steps.Steps(server, self._mode)
        self._started = time.monotonic()
        self._deadline = self._started + (math.inf if pinned else self._mode.max_seconds)
        self.report = Report(
            server="qmlxd" if server.daemon else "url",
            quick=quick,
            machine=this_machine() if server.is_local else None,
            versions={"qmlxd": __version__} | server.daemon.versions if server.daemon else {"qmlxctl": __version__},
            model=server.daemon.model if server.daemon else None,
        )

    def run(self) -> None:
        """Take the steps, the cheap ones first, so that even a slow model gives a figure of each kind."""
        shortest, *longer = self._pinned.contexts if self._pinned else workload.CONTEXTS
        self._meter.begin(num_steps=len(longer) + (6 if self._daemon else 5))
        try:
            self._meter.next_step("Warming up")
            with self._server.chat.time_limit(self._seconds_left()):
                self._steps.calibrate()
            self._measure_context(shortest, seconds_to_leave=0)
            self._measure_edit()
            self._check_restore()
            self._measure_streams()
            for context in longer:
                self._measure_context(context, self._reserve_for_agents())
            self._measure_agents()
            self._measure_memory()
        finally:
            self.report.seconds = time.monotonic() - self._started
            self.report.short_replies = self._steps.num_short_replies
            self.report.refused_fields = self._server.chat.refused_fields

    def _measure_context(self, context: int, seconds_to_leave: float) -> None:
        needed = self._mode.context_needed(context)
        earlier = self.report.contexts[-1].skipped if self.report.contexts else None
        result = ContextResult(context, switch_skipped=self._why_not_stored(needed))
        self.report.contexts.append(result)
        skip = self._why_too_long(context, needed) or earlier
        if context > _MAX_UNSAVED_CONTEXT and not self._pinned:
            skip = skip or result.switch_skipped
        predicted = self._steps.speeds_for(context).context_step_seconds(context, self._mode)
        step = partial(self._steps.context, result)
        title = f"A conversation of {context:,} tokens"
        result.skipped = self._run_step(title, step, predicted, skip, seconds_to_leave)

    def _measure_edit(self) -> None:
        def step() -> None:
            self.report.edit = self._steps.edit()

        needed = 3 * self._mode.edit_tokens + 100
        predicted = self._steps.speeds_for(needed).edit_seconds(self._mode)
        if skipped := self._run_step("Editing a file", step, predicted, self._why_too_long(0, needed)):
            self.report.edit = EditResult(skipped)

    def _check_restore(self) -> None:
        daemon = self._daemon
        if not daemon:
            return

        def step() -> None:
            seconds = None if self._pinned else max(self._seconds_left(), 1)
            self.report.restore_check = steps.check_restore(daemon, seconds)

        predicted = self._steps.speeds_for(_CHECK_TOKENS).check_seconds()
        if skipped := self._run_step("Checking a restore", step, predicted, self._why_not_stored(_CHECK_TOKENS)):
            self.report.restore_check = RestoreCheck("skipped", skipped)

    def _measure_streams(self) -> None:
        *larger, smallest = streams.QUICK_SIZES if self.report.quick else streams.FULL_SIZES
        size = next(filter(self._fits_streams, larger), smallest)

        def step() -> None:
            self.report.streams = self._steps.streams(size)

        cannot_pack = self._daemon and not self._daemon.model.can_pack
        skip = "no packing" if cannot_pack else self._why_too_long(0, self._mode.context_needed(size.context))
        if skipped := self._run_step("One, two and four streams", step, self._streams_seconds(size), skip):
            self.report.streams = StreamsResult(size.context, size.reply_tokens, skipped)

    def _fits_streams(self, size: streams.Size) -> bool:
        needed = self._mode.context_needed(size.context)
        if self._why_too_long(size.context, needed) or self._why_not_stored(streams.NUM_CONVERSATIONS * needed):
            return False
        if self._pinned:
            return size.context <= max(self._pinned.contexts)
        return self._streams_seconds(size) <= _STREAMS_SHARE * self._mode.max_seconds

    def _streams_seconds(self, size: streams.Size) -> float:
        return streams.predict_seconds(self._steps.speeds_for(size.context), size)

    def _measure_agents(self) -> None:
        context = self._choose_agent_context()

        def step() -> None:
            self.report.agents = self._steps.agents(context)

        predicted = self._agents_seconds(context)
        title = f"Three agents at {context:,} tokens each"
        if skipped := self._run_step(title, step, predicted, self._why_no_agents(context)):
            self.report.agents = AgentsResult(context, skipped)

    def _choose_agent_context(self) -> int:
        """Choose the longest that has been measured alone and fits, or else the shortest."""
        if self._pinned:
            return self._pinned.agent_context
        for context in reversed(workload.AGENT_CONTEXTS):
            was_measured = context <= self._steps.speeds_for(context).context
            has_time = _MARGIN * self._agents_seconds(context) <= self._seconds_left()
            if was_measured and has_time and not self._why_no_agents(context):
                return context
        return workload.AGENT_CONTEXTS[0]

    def _measure_memory(self) -> None:
        if self._daemon:
            sizes = {"num_tokens": self._steps.longest_context}
            if (result := self.report.streams) and result.rates:
                sizes["num_streams"] = streams.NUM_CONVERSATIONS
                sizes["num_stream_tokens"] = self._mode.context_needed(result.context)
            answer = self._daemon.call("report", None, **sizes)
            self.report.memory = msgspec.convert(answer["memory"], Memory)
            self.report.other_requests = answer["other_requests"]

    def _run_step(
        self, title: str, step: Callable[[], None], predicted: float, skip: Skip | None, seconds_to_leave: float = 0
    ) -> Skip | None:
        """Run a step, unless `skip` says why not or there is no time. Returns why it was skipped or cut off."""
        seconds = self._seconds_left() - seconds_to_leave
        if skip or _MARGIN * predicted > seconds:
            self._meter.skip_step()
            return skip or "no time"
        self._meter.next_step(title, predicted)
        try:
            with self._server.chat.time_limit(seconds):
                if self._daemon:
                    self._daemon.call("clear")
                step()
        except RefusedError as error:
            warn(str(error))
            return "refused"
        except OutOfTimeError:
            return "no time"
        return None

    def _seconds_left(self) -> float:
        return self._deadline - time.monotonic()

    def _agents_seconds(self, context: int) -> float:
        return self._steps.speeds_for(context).agents_seconds(context, self._mode)

    def _reserve_for_agents(self) -> float:
        least = _MARGIN * self._agents_seconds(workload.AGENT_CONTEXTS[0])
        return max(least, _AGENTS_SHARE * self._mode.max_seconds)

    def _why_no_agents(self, context: int) -> Skip | None:
        needed = self._mode.agent_context_needed(context)
        return self._why_too_long(context, needed) or self._why_not_stored(NUM_AGENTS * needed)

    def _why_too_long(self, context: int, needed: int) -> Skip | None:
        if self._server.max_context:
            return "too long" if needed > self._server.max_context else None
        return "limit unknown" if context > _MAX_UNKNOWN_CONTEXT and not self._pinned else None

    def _why_not_stored(self, num_tokens: int) -> Skip | None:
        if self._daemon and not self._daemon.model.checkpoints:
            return "no checkpoints"
        return "no disk room" if self._daemon and num_tokens > self._daemon.max_stored_tokens else None
