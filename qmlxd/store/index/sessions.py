"""Reports each session's share of a tree, and whether its next turn is warm.

A conversation is warm if a checkpoint holds all of its last turn. Titles and sub-agents share their session's name,
so a session is warm only if both its latest conversation and the longest of the hour before are. After a
compaction, losing the old conversation therefore shows as cold for up to an hour.
"""

from collections.abc import Set

from qmlxd.core.monitoring.status import StoredSession
from qmlxd.store.eviction.conversation import LIVE_SECONDS, Conversation
from qmlxd.store.eviction.policy import Evictor
from qmlxd.store.index.tree import Record, StateSnapshot


def stored_sessions(evictor: Evictor, missing: Set[Record] = frozenset()) -> dict[str, StoredSession]:
    """Describe each session of a tree, counting the `missing` records as unusable."""
    rows: dict[str, StoredSession] = {}
    for record in evictor.tree.records():
        row = rows.setdefault(record.meta.session, StoredSession(record.meta.session))
        row.bytes += record.size
        row.saved_at = max(row.saved_at, record.meta.created)

    by_session: dict[str, list[Conversation]] = {}
    for conversation in evictor.conversations.values():
        by_session.setdefault(conversation.key.session, []).append(conversation)
    for session, conversations in by_session.items():
        if session in rows or any(each.resume_states() for each in conversations):
            row = rows.setdefault(session, StoredSession(session))
            _describe_next_turn(row, conversations, missing)
    return rows


def _describe_next_turn(row: StoredSession, conversations: list[Conversation], missing: Set[Record]) -> None:
    latest = max(conversations, key=lambda each: each.seen)
    recent = [each for each in conversations if latest.seen - each.seen < LIVE_SECONDS]
    longest = max(recent, key=lambda each: each.tokens)
    shown = latest if latest.num_turns > 1 else longest
    row.tokens = max((state.position for state in shown.states), default=0)
    row.warm = _is_warm(latest, missing) and _is_warm(longest, missing)


def _is_warm(conversation: Conversation, missing: Set[Record]) -> bool:
    return any(_is_whole(state, missing) for state in conversation.resume_states())


def _is_whole(state: StateSnapshot, missing: Set[Record]) -> bool:
    return not missing or missing.isdisjoint([state, *state.parent.ancestry()])
