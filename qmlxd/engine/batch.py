"""Runs a decode command for several sequences at once. Runs on the engine's thread.

A command goes through its stages with all of its sequences: the device gets every sequence's work before the host
waits for any. A sequence that fails at one stage keeps its error, and is left out of the later ones.
"""

from collections.abc import Callable, Sequence
from typing import TypeVar

import mlx.core as mx

from qmlxd.engine.decoding import DecodeState
from qmlxd.engine.device import attempt
from qmlxd.engine.protocol import CacheId, ForwardItem, Sample, SampleItem
from qmlxd.engine.runner import ModelRunner
from qmlxd.engine.sampler import PendingSamples

FindState = Callable[[CacheId], DecodeState]


class _Step:
    """One sequence's part of a command: its decode state, its tokens and its first error."""

    state: DecodeState
    tokens: mx.array  # of its forward pass
    error: Exception | None = None

    def reserve(self) -> None:
        self.state.reserve(self.tokens.size)


S = TypeVar("S", bound=_Step)


class _ForwardStep(_Step):
    def __init__(self, item: ForwardItem) -> None:
        self._item = item

    def draft(self, find_state: FindState) -> None:
        item = self._item
        self.state = find_state(item.cache)
        self.tokens = self.state.with_draft(item.token, item.draft, item.mtp_depth)


class _SampleStep(_Step):
    sample: Sample | None = None
    _started: PendingSamples | None = None

    def __init__(self, item: SampleItem) -> None:
        self.item = item

    def start(self, find_state: FindState, runner: ModelRunner) -> None:
        item = self.item
        self.state = find_state(item.cache)
        self._started = self.state.start_sample(item.constraint, item.feed)
        if self._started and item.feed:
            self.tokens = runner.broadcast(self._started.tokens)

    def read(self) -> None:
        self.sample = self.state.read_sample(self._started, self.item.constraint)

    def take(self) -> None:
        if self.sample:
            self.state.take_sample(self.sample, is_fed=self.item.feed)


def forward(runner: ModelRunner, find_state: FindState, items: list[ForwardItem]) -> list[int | Exception]:
    """Implement `Engine.forward`."""
    steps = [_ForwardStep(item) for item in items]
    _run_stage(steps, lambda step: step.draft(find_state))
    _start_pass(runner, steps)
    return [step.error or step.tokens.size - 1 for step in steps]


def sample(runner: ModelRunner, find_state: FindState, items: list[SampleItem]) -> list[Sample | Exception | None]:
    """Implement `Engine.sample`."""
    steps = [_SampleStep(item) for item in items]
    _run_stage(steps, lambda step: step.start(find_state, runner))
    _start_pass(runner, [step for step in steps if step.item.feed])
    _run_stage(steps, _SampleStep.read)
    _run_stage(steps, _SampleStep.take)  # after every read, since a rollback gives the device more work
    return [step.error or step.sample for step in steps]


def forward_broadcast_token(runner: ModelRunner, state: DecodeState) -> None:
    """On a cluster's worker, start the forward pass of the token that the driver is still sampling."""
    step = _Step()
    step.state = state
    step.tokens = runner.broadcast(mx.zeros((1,), mx.uint32))
    _start_pass(runner, [step])
    if step.error:
        raise step.error


def _start_pass(runner: ModelRunner, steps: Sequence[_Step]) -> None:
    _run_stage(steps, _Step.reserve)
    steps = [step for step in steps if not step.error]
    if not steps:
        return
    outputs = runner.start_decode([(step.state.cache, step.tokens) for step in steps])
    for step, output in zip(steps, outputs, strict=True):
        step.error = output if isinstance(output, Exception) else attempt(step.state.begin_pass, output, step.tokens)


def _run_stage(steps: Sequence[S], stage: Callable[[S], None]) -> None:
    for step in steps:
        if not step.error:
            step.error = attempt(stage, step)
