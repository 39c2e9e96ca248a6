"""Chooses which record leaves the cache next. It is pure: the time is passed in.

Room is made before a write, and only as much as the write needs. What a job is reading, or is preempted on, never
goes. `quota.py` takes the first row below, and the rest are the `Tier`s:

    1. Quarantined records, and the trees of models that are not configured, except what pinned sessions need.
    2. DEAD: KV with no state below it, and a segment's end after its last branch. The oldest goes first.
    3. SPARE: superseded and interval states.
    4. IDLE: the states of idle conversations.
    5. EXTRA: states that a live conversation can lose cheaply.
    6. LIVE: live conversations' next-turn checkpoints.
    7. SHARED: prefixes of several conversations, while they have descendants.
    8. PINNED: the next-turn checkpoints of pinned sessions; first those of models that are not configured.

In rows 3 and 4, the state that saves the least recompute per byte goes first, discounted by how long it has gone
unused. In rows 5 and 6, the conversation expected back last goes first: with more conversations than room, that
keeps most turns warm where LRU keeps none.

A conversation is live while it has an open request, and then until it is half again as late as its usual period,
for at most an hour. Periods are counted in requests, not seconds, because only requests cause eviction.

A new interval state displaces only rows 1 to 3, and a prefix or reply state rows 1 to 4. Other saves displace rows
1 to 6, or any row if their session is pinned (`lease.py`). A conversation larger than the cap keeps its longest
prefix that fits. A pin covers the session's longest conversation and its four latest.

Idle records wait in a heap and only live ones are scanned, so a choice costs no more in a large tree.
"""

import heapq
import itertools
import math
from dataclasses import dataclass
from typing import NamedTuple

from cachetools import FIFOCache

from qmlxd.store.eviction.conversation import LIVE_SECONDS, Conversation, Tier
from qmlxd.store.index.tree import Record, Segment, StateSnapshot, Tree
from qmlxd.store.meta import ConversationKey

# Going unused for this long, by either clock, divides a state's value by e.
_DECAY_SECONDS = 4 * 3600
_DECAY_REQUESTS = 30
_MAX_EMPTY_CONVERSATIONS = 1024  # remembered with no state left, for their periods and to explain misses
_DEFAULT_PERIOD = 8  # requests, until some conversation has come back
_MAX_TYPICAL_PERIOD = 64
_NUM_LATEST_PINNED = 4  # of a pinned session's conversations, beside its longest: titles and sub-agents share its name


class EvictionPriority(NamedTuple):
    """A record's place in the order of eviction: the lowest goes first."""

    tier: Tier
    value: float


class _HeapEntry(NamedTuple):
    priority: EvictionPriority  # when it was pushed
    serial: int  # breaks ties, since records cannot be compared
    record: Record


class Victim(NamedTuple):
    priority: EvictionPriority
    record: Record


@dataclass
class RequestClock:
    """A logical clock that counts requests. Trees that share a cap share it, so their priorities are comparable."""

    count: int = 0


class Evictor:
    """Tracks which conversations hold which states of one tree, and orders its records for eviction."""

    def __init__(self, tree: Tree, request_clock: RequestClock | None = None) -> None:
        self.tree = tree
        self._request_clock = request_clock or RequestClock()
        self.pinned_sessions = frozenset[str]()
        self._pinned: set[Conversation] = set()
        self.conversations: dict[ConversationKey, Conversation] = {}
        self.live: dict[Conversation, None] = {}
        self._holders: dict[StateSnapshot, set[Conversation]] = {}
        self._emptied = FIFOCache[ConversationKey, None](_MAX_EMPTY_CONVERSATIONS)
        self._heap: list[_HeapEntry] = []
        self._serial = itertools.count()
        self._typical_period: float | None = None

    def conversation(self, key: ConversationKey) -> Conversation:
        """Return the conversation of this key, creating it if it is new."""
        if key not in self.conversations:
            self.conversations[key] = Conversation(key)
        return self.conversations[key]

    def arrive(self, key: ConversationKey) -> Conversation:
        """Record the start of a request, which makes its conversation live."""
        self._request_clock.count += 1
        conversation = self.conversation(key)
        if conversation.last_request is not None and not conversation.num_open:
            gap = self._request_clock.count - conversation.last_request
            conversation.period = _moving_average(conversation.period, gap)
            self._typical_period = _moving_average(self._typical_period, min(gap, _MAX_TYPICAL_PERIOD))
        conversation.num_open += 1
        self.live[conversation] = None
        self._update_pins(conversation)
        return conversation

    def leave(self, conversation: Conversation, now: float) -> None:
        """Record the end of a request."""
        conversation.num_open -= 1
        conversation.last_request = self._request_clock.count
        conversation.seen = now
        self._update_pins(conversation)
        self.expire(now)

    def pin(self, sessions: frozenset[str]) -> None:
        """Replace the set of pinned sessions. Call it again after conversations have been recovered from disk."""
        self.pinned_sessions = sessions
        by_session: dict[str, list[Conversation]] = {}
        for conversation in self.conversations.values():
            if conversation.key.session in sessions and (conversation.states or conversation.num_open):
                by_session.setdefault(conversation.key.session, []).append(conversation)
        before = self._pinned
        self._pinned = {each for conversations in by_session.values() for each in _conversations_to_pin(conversations)}
        for conversation in before | self._pinned:
            conversation.pinned = conversation in self._pinned
        for conversation in before - self._pinned:
            for state in conversation.states:
                self.requeue(state)

    def protected_states(self) -> list[StateSnapshot]:
        """Return the states that their sessions' pins cover."""
        return [state for each in self._pinned for state in each.states if each.protects(state)]

    def expire(self, now: float) -> None:
        """Move overdue conversations' states to the idle tier."""
        for conversation in [each for each in self.live if self._is_overdue(each, now)]:
            del self.live[conversation]
            held = list(conversation.states.items())
            newest = max((state.position for state, tier in held if tier == Tier.LIVE), default=0)
            for state, tier in held:
                of_an_earlier_turn = state.position < newest and state.meta.kind in ("turn", "reply")
                if tier == Tier.EXTRA and of_an_earlier_turn:
                    self.release(conversation, state, superseded=True)
                self.requeue(state)
            self._bound_empty_conversations(conversation)

    def hold(self, conversation: Conversation, state: StateSnapshot, tier: Tier) -> None:
        """Let a conversation hold a state, in at least this tier."""
        conversation.states[state] = max(tier, conversation.states.get(state, tier))
        self._holders.setdefault(state, set()).add(conversation)
        state.superseded = False

    def release(self, conversation: Conversation, state: StateSnapshot, superseded: bool) -> None:
        """End a conversation's hold on a state. If it was the last, `superseded` says whether the state is spare."""
        del conversation.states[state]
        self._holders[state].remove(conversation)
        if not self._holders[state]:
            del self._holders[state]
            state.superseded = superseded
            self.requeue(state)

    def forget(self, conversation: Conversation) -> None:
        for state in list(conversation.states):
            self.release(conversation, state, superseded=False)
        self.live.pop(conversation, None)
        del self.conversations[conversation.key]

    def holders(self, state: StateSnapshot) -> set[Conversation]:
        return self._holders.get(state, set())

    def touch(self, state: StateSnapshot, now: float) -> None:
        """Record a use of the state."""
        state.used = now / _DECAY_SECONDS + self._request_clock.count / _DECAY_REQUESTS
        state.last_used = now

    def used_since(self, state: StateSnapshot, time: float) -> bool:
        """Return whether a state is in use, is pinned, or has served a conversation since that time."""
        if state.refs or state.last_used >= time:
            return True
        return any(each.num_open or each.pinned or each.seen >= time for each in self.holders(state))

    def cold_without(self, state: StateSnapshot, now: float) -> list[Conversation]:
        """Return the conversations of the last hour whose next turn depends on this state alone.

        Overdue ones count too: they are the first to be evicted, and their users are often just thinking.
        """
        recent = [each for each in self.holders(state) if each.num_open or now - each.seen < LIVE_SECONDS]
        waiting = [each for each in recent if not each.prefilling]
        return [each for each in waiting if each.resume_states() == [state]]

    def remove(self, record: Record) -> list[Record]:
        """Take a record out of the tree, with all that needs it. Return them, children before parents."""
        removed = self.tree.remove(record)
        for state in [each for each in removed if isinstance(each, StateSnapshot)]:
            for conversation in self._holders.pop(state, ()):
                del conversation.states[state]
                self._bound_empty_conversations(conversation)
        assert record.parent
        self.requeue(record.parent)
        for state in record.parent.states.values():
            self.requeue(state)
        return removed

    def requeue(self, record: Record) -> None:
        """Push a record on the heap. Call it whenever its priority may have fallen; a rise is noticed at the top."""
        records = self.tree.num_segments + self.tree.num_states
        if len(self._heap) > 2 * records + 64:
            self._compact_heap()
        if priority := self.priority(record):
            heapq.heappush(self._heap, _HeapEntry(priority, next(self._serial), record))

    def priority(self, record: Record) -> EvictionPriority | None:
        """Return a record's priority, or None if it cannot be evicted now."""
        if record.gone or record.parent is None:
            return None
        if isinstance(record, Segment):
            max_cut = max_cut_position(record)
            is_needed = any(use > max_cut for use in record.uses())
            return None if is_needed else EvictionPriority(Tier.DEAD, record.meta.created)
        return None if record.refs else self._state_priority(record)

    def next_victim(self, max_tier: Tier) -> Victim | None:
        """Return the record to evict next, from no higher tier than `max_tier`."""
        top = self._top()
        victims = [top] if top else []
        nothing_is_idle = top is None or top.priority.tier > Tier.IDLE
        if nothing_is_idle and max_tier > Tier.IDLE:
            victims += self._live_victims()
        victims = [victim for victim in victims if victim.priority.tier <= max_tier]
        return min(victims, key=lambda victim: (victim.priority, -victim.record.meta.end), default=None)

    def _update_pins(self, conversation: Conversation) -> None:
        if conversation.key.session in self.pinned_sessions:
            self.pin(self.pinned_sessions)

    def _state_priority(self, state: StateSnapshot) -> EvictionPriority:
        holders = self.holders(state)
        if self._pinned and any(each.protects(state) for each in holders):
            return EvictionPriority(Tier.PINNED, state.used)
        if state.shared and state.has_descendants():
            return EvictionPriority(Tier.SHARED, state.used)
        live = [each for each in holders if each in self.live]
        if live:
            tier = Tier.LIVE if state.shared else max(each.states[state] for each in live)
            return EvictionPriority(tier, -min(map(self._wait, live)))
        spare = state.superseded or (state.meta.kind == "interval" and not holders)
        value = state.used + math.log(_saved_per_byte(state, spare))
        return EvictionPriority(Tier.SPARE if spare else Tier.IDLE, value)

    def _live_victims(self) -> list[Victim]:
        ranked = [(self.priority(state), state) for conversation in self.live for state in conversation.states]
        return [Victim(priority, state) for priority, state in ranked if priority]

    def _top(self) -> Victim | None:
        """Return the lowest record in the heap, after updating or dropping the outdated entries above it."""
        while self._heap:
            entry = self._heap[0]
            priority = self.priority(entry.record)
            if priority is None or priority.tier in (Tier.EXTRA, Tier.LIVE):
                heapq.heappop(self._heap)
            elif priority > entry.priority:
                heapq.heapreplace(self._heap, _HeapEntry(priority, next(self._serial), entry.record))
            else:
                return Victim(priority, entry.record)
        return None

    def _compact_heap(self) -> None:
        """Keep only each record's lowest entry."""
        lowest = {entry.record: entry for entry in sorted(self._heap, reverse=True)}
        self._heap = [entry for entry in lowest.values() if not entry.record.gone]
        heapq.heapify(self._heap)

    def _age(self, conversation: Conversation) -> int:
        return self._request_clock.count - (conversation.last_request or 0)

    def _period(self, conversation: Conversation) -> float:
        return conversation.period or self._typical_period or _DEFAULT_PERIOD

    def _is_overdue(self, conversation: Conversation, now: float) -> bool:
        if conversation.num_open:
            return False
        is_late = self._age(conversation) > 1.5 * self._period(conversation) + 1
        return is_late or now - conversation.seen > LIVE_SECONDS

    def _wait(self, conversation: Conversation) -> float:
        """Estimate the requests until a conversation returns. Being late, or never having returned, adds to that."""
        if conversation.num_open:
            return -1
        lateness = self._age(conversation) - self._period(conversation)
        wait = 3 * lateness if lateness > 0 else -lateness
        return wait if conversation.period else 2 * wait

    def _is_empty(self, conversation: Conversation) -> bool:
        return not conversation.states and conversation not in self.live

    def _bound_empty_conversations(self, conversation: Conversation) -> None:
        """If this conversation has lost its last state, remember it in place of the oldest such one."""
        if not self._is_empty(conversation):
            return
        if conversation.key not in self._emptied and len(self._emptied) == _MAX_EMPTY_CONVERSATIONS:
            key, _ = self._emptied.popitem()
            if key in self.conversations and self._is_empty(self.conversations[key]):
                del self.conversations[key]
        self._emptied[conversation.key] = None


def _conversations_to_pin(conversations: list[Conversation]) -> list[Conversation]:
    """Choose which conversations of a pinned session the pin covers."""
    latest = heapq.nlargest(_NUM_LATEST_PINNED, conversations, key=lambda each: (each.num_open > 0, each.seen))
    return [*latest, max(conversations, key=lambda each: each.tokens)]


def _moving_average(mean: float | None, value: float) -> float:
    return value if mean is None else 0.7 * mean + 0.3 * value


def max_cut_position(segment: Segment) -> int:
    """Return the last position at which cutting a segment short frees enough to pay for the rewrite."""
    smallest_cut = max(len(segment.tokens) // 8, 8)
    return max(segment.meta.start, segment.meta.end - smallest_cut)


def _saved_per_byte(state: StateSnapshot, spare: bool) -> float:
    """Return the tokens of recompute that a state saves, over the bytes that would go with it.

    A conversation's next-turn checkpoint stands for all of its KV, back to a shared prefix, because its other
    states go before it. Any other state saves only the tokens since the one before it.
    """
    stands_for_its_kv = not spare and state.meta.kind in ("turn", "pause")
    size = state.size
    start = state.position
    for segment, end in state.parent.path_up(state.position):
        earlier = [each for each in segment.states.values() if each.position <= end and each is not state]
        if stands_for_its_kv:
            earlier = [each for each in earlier if each.shared]
        start = max((each.position for each in earlier), default=segment.meta.start)
        if stands_for_its_kv:
            size += segment.size * (end - start) // len(segment.tokens)
        if earlier:
            break
    return (state.position - start) / size
