"""Stands in for the store of a job that leaves nothing on disk, and of a model that has none yet."""

from collections.abc import Mapping
from pathlib import Path
from typing import cast

from qmlxd.core.tokens import Tokens, TokenSpanRef
from qmlxd.core.turns import TurnIndex, TurnIndexKey, TurnRecord
from qmlxd.store.meta import ConversationKey
from qmlxd.store.store import Store
from qmlxd.store.types import Found, LeaseId, Reached


class _NoStore:
    """The part of `Store` that a job uses when it saves nothing.

    A real lease would not do: each one makes the store's conversations older, and an editor sends hundreds.
    """

    def turn_index(self, key: TurnIndexKey) -> TurnIndex:
        return TurnIndex()

    def tokens_at(self, turn_record: TurnRecord) -> Tokens | None:
        return None

    def prefix_len(self, tokens: Tokens) -> int:
        return 0

    def files_to_restore(self, tokens: Tokens, held_segments: Mapping[str, int]) -> list[Path]:
        return []

    def span_ref(self, tokens: Tokens, start: int) -> TokenSpanRef | None:
        return None

    def open_lease(self, key: ConversationKey) -> LeaseId:
        return LeaseId(0)

    def match_prefix(self, lease: LeaseId, tokens: Tokens) -> Found:
        return Found(position=0, num_matched=0)

    def resume(self, lease: LeaseId) -> None: ...

    def close_lease(self, lease: LeaseId, reached: Reached) -> None: ...

    def flush_soon(self) -> None: ...


NO_STORE = cast(Store, _NoStore())
