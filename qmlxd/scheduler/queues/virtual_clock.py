"""One level of weighted fair queuing: among sessions, or among the jobs of one session. Pure.

A member's *lead* is the time that it has had beyond an ideal split. A newcomer starts with none, so being idle earns
nothing. One that leaves with a lead has it still if it comes back soon. Time is divided by a member's weight: one of
weight 4 is level with the others when it has had four times as much.

Each *slot*, the place of one running job, has a quantum of its own. All slots share the leads and the line.
"""

from collections.abc import Collection, Container, Hashable, Iterable, Mapping
from copy import copy
from dataclasses import dataclass
from typing import Generic, Self, TypeVar

T = TypeVar("T", bound=Hashable)

MAX_QUANTUM_SECONDS = 120
_LEAD_SLICES_PER_RIVAL = 3  # the more that wait, the more it costs to take turns, in time and in states written


@dataclass
class _Quantum(Generic[T]):
    member: T
    seconds: float = 0  # that have passed


class VirtualClock(Generic[T]):
    """Tracks each member's virtual time, and hands out quanta in round-robin order."""

    def __init__(self) -> None:
        self.weights: dict[T, float] = {}
        self._quanta: dict[int, _Quantum[T]] = {}  # those under way, by slot
        self._times: dict[T, float] = {}  # in line: the oldest first, and to the back with each quantum
        self._clock = 0.0  # what each would have had of the ideal split
        self._departed: dict[T, float] = {}  # the times of members that left with a lead

    def __len__(self) -> int:
        return len(self._times)

    @property
    def total_weight(self) -> float:
        return sum(self.weights.values())

    def copy(self) -> Self:
        other = copy(self)
        other.weights = dict(self.weights)
        other._quanta = {slot: copy(quantum) for slot, quantum in self._quanta.items()}
        other._times = dict(self._times)
        other._departed = dict(self._departed)
        return other

    def join(self, member: T, weight: float = 1) -> None:
        self.weights[member] = weight
        self._times[member] = max(self._clock, self._departed.pop(member, 0))
        self._catch_up_clock()

    def leave(self, member: T) -> None:
        self._departed[member] = self._times.pop(member)
        del self.weights[member]
        self.end_quanta(self.slots_of(member))
        if self._times:
            self._catch_up_clock()
            self._departed = {each: time for each, time in self._departed.items() if time > self._clock}
        else:
            self._departed = {}  # nobody is left to be ahead of

    def charge(self, shares: Mapping[T, float], saturated: Collection[T] = (), max_lag: float = 0) -> None:
        """Record the seconds that each member has had of one step.

        The `saturated` members could not have used more. Once they are `max_lag` behind, they fall no further.
        """
        seconds = sum(shares.values())
        weight = self.total_weight
        gains = {member: share / self.weights[member] for member, share in shares.items()}
        behind = [member for member in saturated if self.lead(member) < -max_lag]
        left_out = []  # of the ideal split, so that the others divide what these leave
        for member in sorted(behind, key=lambda member: gains.get(member, 0))[: len(self) - 1]:
            if gains.get(member, 0) < seconds / weight:
                left_out.append(member)
                seconds -= shares.get(member, 0)
                weight -= self.weights[member]
        gains.update(dict.fromkeys(left_out, seconds / weight))
        for member, gain in gains.items():
            self._times[member] += gain
        self._clock += seconds / weight
        self._catch_up_clock()
        for quantum in self._quanta.values():
            quantum.seconds += shares.get(quantum.member, 0)

    def lead(self, member: T) -> float:
        return self._times[member] - self._clock

    def max_lead(self, slice_seconds: float) -> float:
        """The lead at which a quantum ends."""
        num_rivals = max(len(self._times) - 1, 1)
        return min(_LEAD_SLICES_PER_RIVAL * num_rivals * slice_seconds, MAX_QUANTUM_SECONDS)

    def choose(self, slot: int, candidates: Container[T], rivals: Iterable[T], slice_seconds: float) -> T | None:
        """Return the candidate whose quantum goes on in a slot, or begin the next one's. None if all are ahead.

        `rivals` are all that want the slot. If even the last of them has a lead, only what exceeds that counts.
        """
        least_lead = max(min(map(self.lead, rivals)), 0)
        quantum = self._quanta.get(slot)
        if quantum and quantum.member in candidates:
            has_time_left = quantum.seconds < MAX_QUANTUM_SECONDS
            if has_time_left and self.lead(quantum.member) - least_lead < self.max_lead(slice_seconds):
                return quantum.member
        self.end_quanta([slot])
        for member in self._times:
            # First slices differ in length, so a lead of less than one says nothing.
            if member in candidates and self.lead(member) - least_lead <= slice_seconds:
                self._quanta[slot] = _Quantum(member)
                self._times[member] = self._times.pop(member)
                return member
        return None

    def slots_of(self, member: T) -> set[int]:
        """The slots in which a member's quantum is under way."""
        return {slot for slot, quantum in self._quanta.items() if quantum.member == member}

    def end_quanta(self, slots: Iterable[int]) -> None:
        for slot in slots:
            self._quanta.pop(slot, None)

    def _catch_up_clock(self) -> None:
        """Advance the clock to the member furthest behind, so that a share left unused puts nobody ahead."""
        self._clock = max(self._clock, min(self._times.values()))
