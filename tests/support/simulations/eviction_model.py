"""The eviction table of qmlxd/store/eviction/policy.py, by brute force.

It stands between the requests and a store, and keeps its own books of what it sees. Of the store it reads only
the tree: each record's kind, age, place and pins. Nothing here may ask the policy, or import from it.
"""

import math
from collections import Counter, defaultdict
from dataclasses import dataclass, field
from enum import IntEnum

from qmlxd.store.index.tree import Segment, StateSnapshot
from qmlxd.store.types import Saved

HOUR = 3600


class Row(IntEnum):
    """The rows of the table. The first, other models' trees, is not part of a tree."""

    BARE_KV = 2
    SPARE = 3
    IDLE = 4
    CHEAP = 5
    NEXT_TURN = 6
    SHARED = 7


@dataclass(eq=False)
class Conversation:
    is_open: bool = False
    is_live: bool = False
    last_request: int = 0  # how many had arrived when its last one ended
    last_time: float = 0
    usual_gap: float | None = None
    started_from: StateSnapshot | None = None
    next_turn: set[StateSnapshot] = field(default_factory=set)
    cheap: set[StateSnapshot] = field(default_factory=set)

    def states(self):
        return {state for state in self.next_turn | self.cheap if not state.gone}


def running_mean(mean, value):
    return value if mean is None else 0.7 * mean + 0.3 * value


class Model:
    """Takes a store's place. `check` judges each choice of a victim."""

    def __init__(self, store, tree, sizes, limit, clock):
        self._store = store
        self._tree = tree
        self._sizes = sizes
        self._limit = limit
        self._clock = clock
        self._requests = 0
        self._everybodys_gap = None
        self._conversations = defaultdict(Conversation)
        self._by_lease = {}
        self._visitors = defaultdict(set)  # of each prefix state
        self._save = None  # the tokens and the kind of the one under way
        self.evicted = Counter()  # by row

    def __getattr__(self, name):
        return getattr(self._store, name)

    # The books.

    def open_lease(self, key):
        self._requests += 1
        conversation = self._conversations[key]
        if conversation.last_request:
            gap = self._requests - conversation.last_request
            conversation.usual_gap = running_mean(conversation.usual_gap, gap)
            self._everybodys_gap = running_mean(self._everybodys_gap, min(gap, 64))
        conversation.is_open = True
        conversation.is_live = True
        lease = self._store.open_lease(key)
        self._by_lease[lease] = conversation
        return lease

    def match_prefix(self, lease, tokens):
        conversation = self._by_lease[lease]
        passed = self._tree.match(tokens[:-1]).states()
        conversation.started_from = passed[-1] if passed else None
        for state in passed:
            if state.meta.kind == "prefix":
                self._visit(conversation, state)
        return self._store.match_prefix(lease, tokens)

    def save(self, lease, tokens, source, kind):
        tokens = tokens[: source.position]
        self._save = (tokens, kind)
        saved = self._store.save(lease, tokens, source, kind)
        self._save = None
        if saved is Saved.OK and kind:
            self._note_state(self._by_lease[lease], self._tree.match(tokens).states()[-1], kind)
        return saved

    def close_lease(self, lease, reached):
        conversation = self._by_lease.pop(lease)
        conversation.is_open = False
        conversation.last_request = self._requests
        conversation.last_time = self._clock.time()
        self._give_up_on_the_overdue()
        self._store.close_lease(lease, reached)

    def _visit(self, conversation, prefix):
        self._visitors[prefix].add(conversation)
        conversation.cheap.add(prefix)

    def _note_state(self, conversation, state, kind):
        if kind == "prefix":
            self._visit(conversation, state)
        elif kind == "reply":
            conversation.cheap.add(state)
        elif kind == "turn" and state is conversation.started_from:
            conversation.next_turn.add(state)
        elif kind == "turn":
            # The earlier states are superseded, but for prefixes and the one that a side question would fall back on.
            prefixes = {old for old in conversation.states() if old.meta.kind == "prefix"}
            conversation.cheap = prefixes | (conversation.states() & {conversation.started_from})
            conversation.next_turn = {state}

    def _give_up_on_the_overdue(self):
        """Only a request makes a conversation live again."""
        for conversation in self._conversations.values():
            if conversation.is_live and self._is_overdue(conversation):
                conversation.is_live = False
                newest = max((state.position for state in conversation.next_turn if not state.gone), default=0)
                earlier = {state for state in conversation.cheap if state.position < newest}
                conversation.cheap -= {state for state in earlier if state.meta.kind != "prefix"}

    def _gap(self, conversation):
        """One that has never come back is taken to be like the others."""
        return conversation.usual_gap or self._everybodys_gap or 8

    def _is_overdue(self, conversation):
        if conversation.is_open:
            return False
        requests_between = self._requests - conversation.last_request - 1
        return requests_between > 1.5 * self._gap(conversation) or self._clock.time() > conversation.last_time + HOUR

    # The verdict.

    def check(self, victim):
        """`victim` is about to be evicted. None says that nothing may be."""
        self._give_up_on_the_overdue()
        assert self._tree.size + self._bytes_wanted() > self._limit, "there is room already"
        users = defaultdict(list)
        for conversation in self._conversations.values():
            for state in conversation.states():
                users[state].append(conversation)
        rows = {record: self._row(record, users[record]) for record in self._tree.records()}
        last_row = self._last_row_that_may_go()
        candidates = {record: row for record, row in rows.items() if row and row <= last_row}
        if victim is None:
            assert not candidates
            return

        row = rows[victim]
        assert row is not None, "it is pinned, or something hangs on it"
        assert row <= last_row
        assert row == min(candidates.values())
        rivals = [record for record in candidates if candidates[record] == row]
        if row is Row.BARE_KV:
            assert victim.meta.created == min(rival.meta.created for rival in rivals)
        if row in (Row.CHEAP, Row.NEXT_TURN):
            waits = {rival: min(self._wait(user) for user in users[rival] if user.is_live) for rival in rivals}
            assert waits[victim] == max(waits.values()), "another conversation is expected back later"
        self.evicted[row] += 1

    def _row(self, record, users):
        """None if it has to stay."""
        if isinstance(record, Segment):
            return Row.BARE_KV if has_a_bare_end(record) else None
        if record.refs:
            return None
        is_shared = len(self._visitors[record]) > 1
        if is_shared and anything_hangs_below(record):
            return Row.SHARED
        live = [user for user in users if user.is_live]
        if live and (is_shared or any(record in user.next_turn for user in live)):
            return Row.NEXT_TURN
        if live:
            return Row.CHEAP
        return Row.IDLE if users else Row.SPARE

    def _wait(self, conversation):
        """Requests until it is expected back. Lateness counts thrice, and a guess at its gap doubles the wait."""
        if conversation.is_open:
            return -1
        due_in = self._gap(conversation) - (self._requests - conversation.last_request)
        wait = max(due_in, -3 * due_in)
        return wait if conversation.usual_gap else 2 * wait

    def _missing_tokens(self):
        tokens, _ = self._save
        return len(tokens) - self._tree.match(tokens).length

    def _bytes_wanted(self):
        """What the save under way has yet to add. With none under way, the cache is being cleared."""
        if self._save is None:
            return math.inf
        _, kind = self._save
        tokens = self._missing_tokens()
        most_records = 3 + tokens // 2048
        kv = tokens * (self._sizes.token + 4)
        return kv + (self._sizes.state if kind else 0) + most_records * self._sizes.header

    def _last_row_that_may_go(self):
        if self._save is None:
            return Row.SHARED
        _, kind = self._save
        if kind == "reply":
            return Row.IDLE
        if kind == "turn" or self._missing_tokens():  # a prompt's KV is part of its next-turn checkpoint
            return Row.NEXT_TURN
        return {"interval": Row.SPARE, "prefix": Row.IDLE}[kind]


def has_a_bare_end(segment):
    """An end of less than an eighth, or than 8 tokens, is not worth a rewrite."""
    branches = [child.meta.start for child in segment.children.values()]
    needed = [*segment.refs, *segment.states, *branches]
    return not needed or segment.meta.end - max(needed) >= max(len(segment.tokens) // 8, 8)


def anything_hangs_below(state):
    segment = state.parent
    if any(child.meta.start >= state.position for child in segment.children.values()):
        return True
    return max(segment.states) > state.position
