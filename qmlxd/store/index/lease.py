"""A job's use of the index: match a checkpoint, keep it from eviction, and add new records below it."""

from itertools import islice, pairwise
from typing import NamedTuple

import numpy as np
from msgspec.structs import replace

from qmlxd.core.tensors import SEGMENT_TOKENS
from qmlxd.core.tokens import PRIVATE, Tokens, are_private
from qmlxd.core.turns import Preamble, TurnRecord
from qmlxd.store.eviction.conversation import Conversation, Tier
from qmlxd.store.eviction.quota import Quota
from qmlxd.store.index.index import Index
from qmlxd.store.index.tree import PrefixMatch, Record, Segment, StateSnapshot, new_record
from qmlxd.store.index.turn import Turn
from qmlxd.store.index.turn_index import extended
from qmlxd.store.meta import ConversationKey, Payload, RecordKind, RecordMeta, StateKind
from qmlxd.store.types import Divergence, Found, Reached, Saved
from qmlxd.store.writeback.ops import Checkpoint, RecordRead

_OPENING_TOKENS = 16
_MAX_BRANCHES_COMPARED = 64  # of a segment's children, the newest
# The highest tier that a new state of each kind may evict.
_DISPLACES: dict[StateKind, Tier] = {
    "interval": Tier.SPARE,
    "prefix": Tier.IDLE,
    "reply": Tier.IDLE,
    "turn": Tier.LIVE,
    "pause": Tier.LIVE,
    "branch": Tier.LIVE,
}


class Missing(NamedTuple):
    """A record that a save has yet to add."""

    kind: RecordKind
    start: int
    end: int
    size: int  # of its tensors
    displaces: Tier


class _PrefixRef:
    """A job's references: to the KV up to a position, and perhaps to the state there."""

    def __init__(self, index: Index) -> None:
        self._index = index
        self.position = 0
        self.segment: Segment | None = None
        self.state: StateSnapshot | None = None

    def move(self, position: int, segment: Segment, state: StateSnapshot | None = None) -> None:
        """Reference another prefix instead. The new references are taken before the old are dropped."""
        self._index.add_ref(segment, position)
        if state:
            self._index.add_ref(state, position)
        self.release()
        self.position = position
        self.segment = segment
        self.state = state

    def release_state(self) -> None:
        if self.state:
            self._index.drop_ref(self.state, self.position)
        self.state = None

    def release(self) -> None:
        if self.segment:
            self._index.drop_ref(self.segment, self.position)
        self.segment = None
        self.release_state()


class Lease:
    """One job's hold on the index, from its arrival to its end.

    A save is `begin_save`, `meta_for` and `add` for each missing record, and then `end_save`. The store releases its
    lock between them, to copy the tensors.
    """

    def __init__(self, index: Index, quota: Quota, key: ConversationKey) -> None:
        self._index = index
        self._quota = quota
        self._sizes = index.sizes
        self._key = key
        self._refs = _PrefixRef(index)
        self._match = PrefixMatch(index.tree.root, [])  # of the last lookup
        self._private: list[Segment] = []  # salted segments, which go when the lease closes
        self.turn = Turn(index, key)

    def close(self, reached: Reached) -> None:
        self._refs.release()
        self.turn.end(reached)
        self._index.remove_all(self._private)

    def match_prefix(self, tokens: Tokens) -> Found:
        """Find and reference the deepest checkpoint that leaves at least one token to compute."""
        self._match = self._index.tree.match(tokens)
        usable = self._match.upto(len(tokens) - 1)
        states = usable.states()
        self.turn.pass_through(states)
        position = resume_position(self._index, usable)
        state = states[-1] if states and self._sizes.state else None
        self._refs.move(position, usable.upto(position).leaf, state)
        return Found(position, self._match.length)

    def checkpoint_records(self) -> list[Record]:
        """Return the records of the checkpoint that was last matched."""
        records: list[Record] = [span.segment for span in self._match.upto(self._refs.position).spans]
        return [*records, self._refs.state] if self._refs.state else records

    def checkpoint(self) -> Checkpoint:
        """Return the reads that restore the checkpoint that was last matched."""
        spans = self._match.upto(self._refs.position).spans
        segments = [self._record_read(segment, end) for segment, end in spans]
        state = self._refs.state
        return Checkpoint(segments, self._record_read(state, state.position) if state else None)

    def resume(self) -> None:
        """Release the state that the job started from. Only the KV above it is still needed."""
        self._refs.release_state()
        self.turn.resume()

    def divergence(self, length: int) -> Divergence | None:
        """Return up to `length` cached tokens that follow the match, preferring this conversation's or session's."""
        ours = {segment for segment in _held_by(self.turn.conversation) if segment.meta.key == self._key}
        siblings = [each for key, each in self._index.evictor.conversations.items() if key.session == self._key.session]
        of_session = _held_by(*siblings)  # whoever computed them first
        followed: list[Segment] = []
        parts: list[Tokens] = []
        segment = self._match.leaf
        position = self._match.length
        while position < self._match.length + length:
            branches = _continuations(segment, position)
            if not branches:
                break
            segment = max(branches, key=lambda branch: (branch in ours, branch in of_session))
            followed.append(segment)
            parts.append(segment.tokens[position - segment.meta.start :])
            position = segment.meta.end
        if not followed:
            return None
        key = followed[0].meta.key
        same_session = key.session == self._key.session or followed[0] in of_session
        return Divergence(np.concatenate(parts)[:length], same_session, key == self._key)

    def max_cacheable(self) -> int:
        """Return the length of the longest prefix that the cache could keep, beside what cannot be evicted."""
        sizes = self._sizes
        room = self._quota.limit - self._quota.protected_size(self._displaces("turn")) - sizes.state - 8 * sizes.header
        token_bytes = self._index.token_bytes + 2 * sizes.header / SEGMENT_TOKENS
        return self._refs.position + int(room / token_bytes)

    def begin_save(self, tokens: Tokens, num_dequantized: int, kind: StateKind | None) -> list[Missing] | Saved:
        """Reference what the tree has of these tokens. Return the records to add, or why the save cannot succeed."""
        match = self._index.tree.match(tokens)
        state = match.state_at(len(tokens))
        self._refs.move(match.length, match.leaf, state)
        if not len(tokens):
            return Saved.EMPTY
        if match.length < num_dequantized:
            return Saved.LOSSY

        missing = self._missing_kv(match.length, tokens, kind)
        if kind and not state:
            missing.append(Missing(kind, len(tokens), len(tokens), self._sizes.state, self._displaces(kind)))
        size = sum(map(self._max_bytes, missing))
        if not self._quota.could_hold(size, self._displaces("turn")):
            return Saved.NO_ROOM
        # A reply's KV is useless without its state, so it is saved whole or not at all.
        if kind == "reply" and not self._quota.make_room(size, self._displaces(kind)):
            return Saved.NO_ROOM
        return missing

    def meta_for(self, missing: Missing, record_id: str, scalars: str) -> RecordMeta:
        assert self._refs.segment
        return RecordMeta(
            id=record_id,
            kind=missing.kind,
            parent=self._refs.segment.meta.id,
            start=missing.start,
            end=missing.end,
            session=self._key.session,
            lineage=self._key.lineage,
            created=self._index.clock.time(),
            scalars=scalars,
        )

    def add(self, payload: Payload, size: int, displaces: Tier) -> Saved:
        """Attach a record below the referenced prefix, evicting up to `displaces`, and move the reference to it."""
        parent = self._refs.segment
        assert parent
        record = new_record(payload.meta, size, parent, payload.tokens)
        if not self._index.tree.fits(record):
            return Saved.OVERTAKEN
        if not self._quota.make_room(size, displaces):
            return Saved.NO_ROOM
        self._index.add(record, payload)
        if isinstance(record, StateSnapshot):
            self._refs.move(record.position, parent, record)
        else:
            self._refs.move(record.meta.end, record)
            if are_private(record.tokens):
                self._private.append(record)
        return Saved.OK

    def end_save(self, kind: StateKind | None) -> Saved:
        """Hand the saved state to the conversation, unless it was removed meanwhile."""
        state = self._refs.state
        is_lost = state is not None and state.gone
        if kind and state and not is_lost:
            self.turn.keep(state, kind)
        self._refs.release_state()
        return Saved.OVERTAKEN if is_lost else Saved.OK

    def add_turn_record(self, name: str, tokens: Tokens, turn_record: TurnRecord, preamble: Preamble) -> None:
        """Add a turn to the named turn index, if the tree holds its tokens and there is room."""
        match = self._index.tree.match(tokens)
        if match.length < len(tokens):
            return
        old = self._index.turn_indexes.get(name)
        new = extended(old.turn_index, replace(turn_record, segment=match.leaf.meta.id), preamble)
        if self._quota.make_room(max(new.size - old.size, 0), Tier.EXTRA):
            self._index.turn_indexes.put(name, new)

    def record_to_discard(self, tokens: Tokens) -> Record | None:
        """Choose what to quarantine of the checkpoint at the end of these tokens, which has given NaN logits.

        First it is the KV that only this conversation uses, or else the state. KV that others share goes only
        when the same conversation fails again, the deepest segment first, or a bad one would never be replaced.
        """
        match = self._index.tree.match(tokens)
        path = [span.segment for span in match.spans]
        repeated = [segment for segment in path if self._index.suspects.get(segment.meta.id) == self._key]
        self._index.suspects.update({segment.meta.id: self._key for segment in path})
        if repeated:
            return repeated[-1]
        return next(filter(self._is_ours_alone, path), None) or match.state_at(len(tokens))

    def _displaces(self, kind: StateKind) -> Tier:
        """Return the highest tier that a new state of this kind may evict.

        A pinned session may evict what pins protect, or a cache that is full of pins could never follow it.
        """
        tier = _DISPLACES[kind]
        return Tier.PINNED if tier == Tier.LIVE and self.turn.conversation.pinned else tier

    def _is_ours_alone(self, segment: Segment) -> bool:
        records = [segment, *self._index.tree.records(segment)]
        states = [record for record in records if isinstance(record, StateSnapshot)]
        users = {record.meta.key for record in records}
        users.update(holder.key for state in states for holder in self._index.evictor.holders(state))
        return users == {self._key}

    def _record_read(self, record: Record, end: int) -> RecordRead:
        return RecordRead(record.meta, end, self._index.write_queue.queued(record))

    def _missing_kv(self, start: int, tokens: Tokens, kind: StateKind | None) -> list[Missing]:
        """Split the tokens from `start` on into the segments to add."""
        end = len(tokens)
        # Every chat opens with the same few tokens, and should not depend on a large record for their sake.
        if start == 0 and end > 2 * _OPENING_TOKENS:
            cuts = [0, *range(_OPENING_TOKENS, end, SEGMENT_TOKENS), end]
        else:
            cuts = [*range(start, end, SEGMENT_TOKENS), end]
        if tokens[-1] >= PRIVATE:  # a segment is private as a whole, or not at all
            first_private = start + int(np.count_nonzero(tokens[start:] < PRIVATE))
            cuts = sorted({*cuts, first_private})
        # A prompt's KV is on the way to its turn's checkpoint.
        displaces = self._displaces("reply" if kind == "reply" else "turn")
        token_bytes = self._sizes.token
        return [Missing("segment", at, until, (until - at) * token_bytes, displaces) for at, until in pairwise(cuts)]

    def _max_bytes(self, missing: Missing) -> int:
        if missing.kind == "segment":
            return (missing.end - missing.start) * self._index.token_bytes + self._sizes.header
        return missing.size + self._sizes.header


def resume_position(index: Index, match: PrefixMatch) -> int:
    """Return where a match can resume: a hybrid model only at a saved state, one with KV alone anywhere."""
    if not index.sizes.state:
        return match.length
    return max((state.position for state in match.states()), default=0)


def _held_by(*conversations: Conversation) -> set[Segment]:
    """Return the segments above these conversations' states."""
    return {segment for each in conversations for state in each.states for segment in state.parent.ancestry()}


def _continuations(segment: Segment, position: int) -> list[Segment]:
    """Return the segments that continue from a position in this one, the newest first."""
    newest = islice(reversed(segment.children.values()), _MAX_BRANCHES_COMPARED)
    branches = [child for child in newest if child.meta.start == position and not are_private(child.tokens)]
    if position < segment.meta.end:
        branches.append(segment)
    return branches
