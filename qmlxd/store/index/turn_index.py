"""Keeps each conversation's turn index in step with the tree.

A turn record lasts as long as the tree holds its tokens, and an index's file as long as it has a record.
"""

from typing import NamedTuple

import numpy as np
from msgspec.structs import replace

from qmlxd.core.tokens import Tokens
from qmlxd.core.turns import GeneratedReply, Preamble, TurnIndex, TurnRecord
from qmlxd.core.units import MiB
from qmlxd.store import meta
from qmlxd.store.index.tree import Segment
from qmlxd.store.writeback.queue import WriteQueue

MAX_TURN_RECORDS = 256
MAX_BYTES = 4 * MiB
_NUM_NEWEST_PREAMBLES = 4  # a template that drops reasoning goes back to the last user message, and its preamble
_MAX_REPLIES = 4  # to one turn, for a client that chooses among several


class SizedTurnIndex(NamedTuple):
    """A turn index, and the size of its file."""

    turn_index: TurnIndex
    size: int

    @staticmethod
    def of(turn_index: TurnIndex) -> "SizedTurnIndex":
        return SizedTurnIndex(turn_index, len(meta.encode_turn_index(turn_index)))


class TurnIndexes:
    """The turn indexes of one tree, by file name."""

    def __init__(self, write_queue: WriteQueue) -> None:
        self.size = 0
        self._write_queue = write_queue
        self._by_name: dict[str, SizedTurnIndex] = {}
        self._segments: dict[str, Segment] = {}  # by id
        self._users: dict[str, set[str]] = {}  # by a segment's id, the indexes that point into it

    def names(self) -> list[str]:
        return list(self._by_name)

    def get(self, name: str) -> SizedTurnIndex:
        return self._by_name.get(name) or SizedTurnIndex(TurnIndex(), 0)

    def tokens_at(self, turn_record: TurnRecord) -> Tokens | None:
        """Return the tokens of a turn's prompt, or None if the tree has lost them."""
        if not self._holds(turn_record):
            return None
        spans = list(self._segments[turn_record.segment].path_up(turn_record.position))
        return np.concatenate([segment.tokens[: end - segment.meta.start] for segment, end in reversed(spans)])

    def put(self, name: str, new: SizedTurnIndex) -> None:
        """Replace an index and queue its write, without the turns that the tree has lost."""
        self.adopt(name, new)
        self._sync_with_tree(name)

    def adopt(self, name: str, found: SizedTurnIndex) -> None:
        """Replace an index without writing it, as for one that a scan has found."""
        self._drop(name)
        self._by_name[name] = found
        self.size += found.size
        for turn_record in found.turn_index.turn_records:
            self._users.setdefault(turn_record.segment, set()).add(name)

    def is_outdated(self, name: str) -> bool:
        turn_records = self.get(name).turn_index.turn_records
        return not turn_records or not all(map(self._holds, turn_records))

    def forget(self, session: str) -> None:
        for name in self.names():
            if meta.is_turn_index_of(session, name):
                self._delete(name, session)

    def add_segment(self, segment: Segment) -> None:
        self._segments[segment.meta.id] = segment

    def drop_lost_turns(self, segments: list[Segment]) -> None:
        """Drop the turns that pointed into these segments, which were removed or cut short."""
        names = {name for segment in segments for name in self._users.get(segment.meta.id, ())}
        for segment in segments:
            if segment.gone:
                del self._segments[segment.meta.id]
        for name in sorted(names):
            if self.is_outdated(name):
                self._sync_with_tree(name)

    def _sync_with_tree(self, name: str) -> None:
        """Drop an index's lost turns, and queue its write, or its deletion if none is left."""
        turn_index = self.get(name).turn_index
        held = [turn_record for turn_record in turn_index.turn_records if self._holds(turn_record)]
        if not held:
            self._delete(name, session="")
            return
        if len(held) < len(turn_index.turn_records):
            self.adopt(name, SizedTurnIndex.of(_with_only(held, turn_index.preambles)))
        self._write_queue.write_turn_index(name)

    def _holds(self, turn_record: TurnRecord) -> bool:
        segment = self._segments.get(turn_record.segment)
        return segment is not None and segment.meta.start < turn_record.position <= segment.meta.end

    def _delete(self, name: str, session: str) -> None:
        self._drop(name)
        self._write_queue.delete_turn_index(name, session)

    def _drop(self, name: str) -> None:
        turn_index, size = self._by_name.pop(name, SizedTurnIndex(TurnIndex(), 0))
        self.size -= size
        for segment_id in {turn_record.segment for turn_record in turn_index.turn_records}:
            self._users[segment_id].remove(name)
            if not self._users[segment_id]:
                del self._users[segment_id]


def extended(turn_index: TurnIndex, turn_record: TurnRecord, preamble: Preamble) -> SizedTurnIndex:
    """Return the index with one more turn, dropping the oldest turns to stay within the limits."""
    turn_records = {each.id: each for each in turn_index.turn_records}
    if same := turn_records.get(turn_record.id):
        replies = _newest_replies([*same.replies, *turn_record.replies])
        answers = list(dict.fromkeys([*same.answers, *turn_record.answers]))[-_MAX_REPLIES:]
        turn_record = replace(
            same,
            segment=turn_record.segment,
            preamble_as_sent=turn_record.preamble_as_sent,
            replies=replies,
            answers=answers,
        )
    turn_records[turn_record.id] = turn_record
    preambles = turn_index.preambles | {turn_record.preamble: preamble}
    kept = list(turn_records.values())[-MAX_TURN_RECORDS:]
    sized = SizedTurnIndex.of(_with_only(kept, preambles))
    while sized.size > MAX_BYTES and len(kept) > 1:
        kept = kept[len(kept) // 2 :]
        sized = SizedTurnIndex.of(_with_only(kept, preambles))
    return sized


def _newest_replies(replies: list[GeneratedReply]) -> list[GeneratedReply]:
    """Keep the last few replies, and of those that mean the same only the last, which is the one that comes back."""
    by_meaning = {reply.meaning: reply for reply in replies}
    return list(by_meaning.values())[-_MAX_REPLIES:]


def _with_only(turn_records: list[TurnRecord], preambles: dict[str, Preamble]) -> TurnIndex:
    """Build an index of these turns, keeping only the replies and preambles that a next prompt can use.

    Those belong to the recent turns, which at most one turn has followed; older replies stand in later turns' tokens.
    The newest few preambles stay as well.
    """
    recent = TurnIndex(turn_records).recent()
    trimmed = [each if each.id in recent or not each.replies else replace(each, replies=[]) for each in turn_records]
    wanted = {turn_record.preamble for turn_record in turn_records if turn_record.id in recent}
    newest_first = list(dict.fromkeys(turn_record.preamble for turn_record in reversed(turn_records)))
    wanted.update(newest_first[:_NUM_NEWEST_PREAMBLES])
    return TurnIndex(trimmed, {digest: preamble for digest, preamble in preambles.items() if digest in wanted})
