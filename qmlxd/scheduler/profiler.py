"""Measures what decode steps cost while the worker is idle, so that no request waits for it. On the worker's thread.

Steps are timed through the engine's own commands, on a short scratch cache beside the resident one. When work comes,
the forward pass under way is the last, and the next idle time goes on from there.

Each load of a model measures at least once. Steady load from other programs cannot be seen in the timings, so a stored
profile is never final, and a new one is checked by a later measurement. `QMLXD_PROFILE=off` stops all measuring.

A first start uses a cautious built-in profile. The stored one is replaced if a new one is 1.3 times as fast anywhere.
After a new one, or repeats that disagree, it measures again: 15 s later, and then at doubling intervals.
"""

import math
import os
import time
from collections.abc import Callable
from contextlib import suppress

import numpy as np
import structlog

from qmlxd.core.request import Sampling
from qmlxd.core.tokens import NO_TOKENS, TokenConstraint, Tokens
from qmlxd.engine.memory.plan import RESERVE_TOKENS
from qmlxd.engine.protocol import DeviceError, Engine, LatencyProfile
from qmlxd.scheduler.cache.handle import CacheHandle
from qmlxd.scheduler.spec_decode.timings import Probe, Timings, improves_on

log = structlog.get_logger()
_NUM_ROUNDS = 3  # of all probes
_FIRST_PAUSE_SECONDS = 15.0  # before the next measurement; each pause is twice the last
_NUM_PLAIN_STEPS = 4
_NUM_PROMPT_TOKENS = 16


class _InterruptedError(Exception):
    """The worker has work to do."""


class IdleProfiler:
    """Decides when to measure, and which measurement to keep, during one load of a model."""

    def __init__(self, engine: Engine, known: LatencyProfile | None, adopt: Callable[[LatencyProfile], None]) -> None:
        """`known` is the last measured profile, and `adopt` is called with each better one."""
        self._engine = engine
        self._plan = engine.describe().plan
        self._known = known
        self._adopt = adopt
        self._timings = Timings(self._plan.fits_mtp(0))
        self._due = math.inf if os.environ.get("QMLXD_PROFILE") == "off" else -math.inf
        self._pause_seconds = _FIRST_PAUSE_SECONDS

    def is_due(self, resident_position: int) -> bool:
        """Whether a measurement is wanted, and the memory plan has room for it beside the resident cache."""
        return time.monotonic() >= self._due and self._has_room(resident_position)

    def measure(self, should_stop: Callable[[], bool]) -> None:
        """Go on with the measurement, asking `should_stop` after each forward pass. Raises DeviceError."""
        try:
            with suppress(_InterruptedError):
                self._take_timings(should_stop)
                self._conclude()
        except DeviceError:
            raise
        except Exception:
            log.exception("could not measure what drafts cost")
            self._due = math.inf

    def _has_room(self, resident_position: int) -> bool:
        plan = self._plan
        if plan.fits_mtp(0) and not plan.fits_mtp(resident_position):
            return False  # the MTP module would have to be loaded again
        scratch_bytes = plan.dims.held_state_bytes + 2 * RESERVE_TOKENS * plan.dims.token_bytes
        pass_bytes = plan.activation_bytes // 4 + plan.budget(0).pool_bytes
        held_bytes = self._engine.memory().active_bytes + plan.queue_bytes
        return held_bytes + scratch_bytes + pass_bytes <= plan.peak_bytes

    def _take_timings(self, should_stop: Callable[[], bool]) -> None:
        cache = CacheHandle(self._engine)
        try:
            timer = _ProbeTimer(self._engine, cache, should_stop)
            while self._timings.num_rounds < _NUM_ROUNDS:
                probe = self._timings.next_probe
                self._timings.add(probe, timer.time(probe))
        finally:
            cache.free()

    def _conclude(self) -> None:
        """Drop disturbed timings, and adopt a better profile. After either, measure again later."""
        timings = self._timings
        self._timings = Timings(self._plan.fits_mtp(0))
        self._due = time.monotonic() + self._pause_seconds
        self._pause_seconds *= 2
        if not timings.is_steady():
            log.info("measuring what drafts cost was disturbed, and will be done again")
            return
        profile = timings.profile()
        is_better = self._known is None or improves_on(profile, self._known)
        log.info("measured what drafts cost", changed=is_better)
        if is_better:
            self._known = profile
            self._adopt(profile)
        else:
            self._due = math.inf


class _ProbeTimer:
    """Times steps over random tokens, which reach as many experts as a real draft would."""

    def __init__(self, engine: Engine, cache: CacheHandle, should_stop: Callable[[], bool]) -> None:
        self._engine = engine
        self._cache = cache
        self._should_stop = should_stop
        self._random = np.random.default_rng(0)
        cache.prefill(self._tokens(_NUM_PROMPT_TOKENS), _NUM_PROMPT_TOKENS, logits=True)
        cache.start_sampling(Sampling(temperature=0), None, NO_TOKENS)
        self._sample(feed=False)

    def time(self, probe: Probe) -> float:
        """Time one probe. Raises _InterruptedError if work came meanwhile, since that has disturbed it."""
        match probe.kind:
            case "plain":
                seconds = self._time_plain_step()
            case "draft":
                seconds = self._time_draft_step(probe.num_tokens)
            case "attention":
                seconds = self._engine.time_attention(probe.num_tokens)
            case "mtp":
                seconds = self._engine.time_mtp()
        self._raise_if_interrupted()
        return seconds

    def _time_plain_step(self) -> float:
        """Time a step with no draft, which starts before its token is read."""
        self._cache.forward(int(self._tokens(1)[0]), [], 0)
        self._sample(feed=True)
        started = time.perf_counter()
        for _ in range(_NUM_PLAIN_STEPS):
            self._sample(feed=True)
        seconds = time.perf_counter() - started
        self._sample(feed=False)
        return seconds / _NUM_PLAIN_STEPS

    def _time_draft_step(self, num_tokens: int) -> float:
        """Time a step of a token and its draft, `num_tokens` in all, with its rollback."""
        token, *draft = self._tokens(num_tokens).tolist()
        started = time.perf_counter()
        self._cache.forward(token, draft, 0)
        self._sample(feed=False)
        self._cache.roll_back_draft()
        self._engine.synchronize()
        return time.perf_counter() - started

    def _sample(self, feed: bool) -> None:
        self._cache.sample(TokenConstraint(), feed)
        self._raise_if_interrupted()

    def _raise_if_interrupted(self) -> None:
        if self._should_stop():
            raise _InterruptedError

    def _tokens(self, num_tokens: int) -> Tokens:
        return self._random.integers(self._engine.describe().vocab_size, size=num_tokens, dtype=np.uint32)
