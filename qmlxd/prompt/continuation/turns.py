"""Finds the earlier turn that a request continues. Pure.

Several conversations may share a turn index, and even their messages: a fork, a retry, a sub-agent with the same
task. Their turns form a forest. The request takes the branch whose preamble is nearest to its own, and on that branch
the longest history. Where forks have the same history under other preambles, it takes none.
"""

import math
from collections.abc import Callable, Iterator

from qmlxd.core.turns import GeneratedReply, Preamble, TurnIndex, TurnRecord
from qmlxd.prompt.continuation.canonical import MessageHasher, PrefixHashes


class TurnMatcher:
    """Matches one request against a turn index."""

    def __init__(self, turn_index: TurnIndex, history: PrefixHashes, preamble: str) -> None:
        """`preamble` is the digest of the request's preamble."""
        self._turn_index = turn_index
        self._history = history
        self._preamble = preamble
        self._by_id = {turn_record.id: turn_record for turn_record in turn_index.turn_records}

    def nearest(self, distance: Callable[[Preamble], int]) -> TurnRecord | None:
        """Find the turn to continue. `distance` measures an earlier preamble against the request's."""
        passed = [turn_record for turn_record in self._turn_index.turn_records if self._is_on_the_way(turn_record)]
        ends = self._last_on_their_branches(passed)
        distances = {
            preamble: self._distance(preamble, distance) for preamble in {turn_record.preamble for turn_record in ends}
        }

        def rank(turn_record: TurnRecord) -> tuple[float, int, bool]:
            return distances[turn_record.preamble], -turn_record.messages, not self.reply_after(turn_record)

        best = min(reversed(ends), key=rank, default=None)
        if best and best.preamble != self._preamble and self._has_a_rival(best, ends):
            return None
        return best

    def ancestors(self, turn_record: TurnRecord) -> Iterator[TurnRecord]:
        parent = self._by_id.get(turn_record.parent)
        while parent and parent.messages < turn_record.messages:
            yield parent
            turn_record = parent
            parent = self._by_id.get(turn_record.parent)

    def preamble_of(self, turn_record: TurnRecord) -> Preamble | None:
        return self._turn_index.preambles.get(turn_record.preamble)

    def reply_after(self, turn_record: TurnRecord) -> GeneratedReply | None:
        """Find the reply that we generated to that turn, if the request holds one that means the same."""
        following = self._history.messages[turn_record.messages : turn_record.messages + 1]
        for message in following:
            for reply in reversed(turn_record.replies):
                if MessageHasher(reply.schemas).hash_of(message).agrees_with(reply.meaning):
                    return reply
        return None

    def follows_own_reply(self, turn_record: TurnRecord) -> bool:
        """Whether the request holds a reply that we generated, up to that turn or to it.

        Only that makes it the same conversation: strangers may share a name and a few-shot history.
        """
        if turn_record.follows_own_reply or self.reply_after(turn_record):
            return True
        following = self._history.messages[turn_record.messages : turn_record.messages + 1]
        answers = map(self._history.hasher.answer_hash_of, following)
        return any(answer.agrees_with(ours) for answer in answers for ours in turn_record.answers)

    def is_continued(self, turn_record: TurnRecord) -> bool:
        """Whether the request goes on from that turn, and neither goes back to it nor rewrites what followed."""
        children = [each for each in self._turn_index.turn_records if each.parent == turn_record.id]
        if not children:
            return True
        if turn_record.id not in self._turn_index.recent():
            return False
        if self._is_repeated(turn_record) or self.reply_after(turn_record):
            return True
        steps = [child.first_step for child in children if child.first_step]
        return any(self._history.begins_with(turn_record.messages + 1, step) for step in steps)

    def _has_a_rival(self, best: TurnRecord, ends: list[TurnRecord]) -> bool:
        """Whether forks have said the same under other preambles, so that the request may be of either."""
        since = min(best.messages, self._history.last_reply)
        return any(turn_record.messages >= since and turn_record.preamble != best.preamble for turn_record in ends)

    def _last_on_their_branches(self, turn_records: list[TurnRecord]) -> list[TurnRecord]:
        """Drop the turns that are ancestors of others among these."""
        followed: set[str] = set()
        for turn_record in turn_records:
            for ancestor in self.ancestors(turn_record):
                if ancestor.id in followed:
                    break
                followed.add(ancestor.id)
        return [turn_record for turn_record in turn_records if turn_record.id not in followed]

    def _is_on_the_way(self, turn_record: TurnRecord) -> bool:
        """Whether the request's history passes through that turn."""
        if not self._history.begins_with(turn_record.messages, turn_record.history):
            return False
        if turn_record.preamble == self._preamble or not turn_record.preamble_changed:
            return True
        # The preamble changed at that very turn, to another than the request's. It may have been another try's.
        if self._is_repeated(turn_record):
            return False
        parent = self._by_id.get(turn_record.parent)
        never_changed = parent is not None and parent.preamble == self._preamble
        return not never_changed or self.reply_after(turn_record) is not None

    def _is_repeated(self, turn_record: TurnRecord) -> bool:
        """Whether the request is a retry of that turn."""
        return turn_record.messages == len(self._history.messages)

    def _distance(self, preamble: str, distance: Callable[[Preamble], int]) -> float:
        if preamble == self._preamble:
            return -1
        known = self._turn_index.preambles.get(preamble)
        return distance(known) if known else math.inf
