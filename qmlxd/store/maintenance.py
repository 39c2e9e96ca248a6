"""What an operator does to a cache folder, with the daemon running or stopped."""

from collections.abc import Callable, Iterator
from typing import Any

from msgspec.structs import replace

from qmlxd.errors import UserError
from qmlxd.store.eviction import Tier
from qmlxd.store.folder import Folder, file_name, our_files, read_info, size_of
from qmlxd.store.store import Store
from qmlxd.store.tree import Record, Segment

Json = dict[str, Any]


class Maintenance:
    def __init__(self, folder: Folder, active: Store | None = None) -> None:
        self._folder, self._active = folder, active

    def run(self, action: str, arguments: list[Any]) -> Json:
        actions: list[Callable[..., Json]] = [self.ls, self.verify, self.prune, self.clear, self.forget]
        return next(each for each in actions if each.__name__ == action)(*arguments)

    def ls(self) -> Json:
        trees = []
        for store in self._stores():
            info = read_info(store.path)
            trees.append(
                {
                    "tree": store.path.name,
                    "model": info and info.model,
                    "precision": info and info.precision,
                    "active": store is self._active,
                    "segments": store.tree.segment_count,
                    "states": store.tree.state_count,
                    "bytes": store.tree.size,
                    "sessions": list(sessions(store).values()),
                }
            )
        return {"folder": str(self._folder.root), "bytes": self._size(), "trees": trees}

    def verify(self) -> Json:
        """Read every record, and set aside those that are damaged."""
        checked, dependents, bad = 0, 0, []
        for store in self._stores():
            bad += [{"file": path.name, "reason": "damaged, or its parent is missing"} for path in store.damaged]
            store.set_aside_damaged()
            store.damaged = []
            with store.changed:
                records = [record for record in store.tree.records() if not store.writer.queued(record)]
            for record in records:
                checked += not record.gone
                dependents += record.gone
                if not record.gone and isinstance(problem := store.read_whole(record), str):
                    bad.append({"file": file_name(record.meta), "reason": problem})
        return {"checked": checked, "bad": bad, "dropped_with_them": dependents if bad else 0}

    def prune(self, max_bytes: int | None = None) -> Json:
        """Remove what no next turn needs; then, with `max_bytes`, evict down to that size."""
        before = self._size()
        for store in self._stores(keep_others=self._active is None):
            with store.changed:
                store.make_room(0, Tier.SPARE, limit=0)
            _remove_set_aside(store)
        if max_bytes is not None:
            for store in self._stores():
                excess = self._size() - max_bytes
                with store.changed:
                    store.make_room(0, Tier.SHARED, limit=max(store.size - store.writer.size - excess, 0))
        return self._freed(before)

    def clear(self) -> Json:
        """Remove everything but what open requests have pinned."""
        before = self._size()
        for store in self._stores(keep_others=False):
            with store.changed:
                store.epoch += 1
                store.make_room(0, Tier.SHARED, limit=0)
        return self._freed(before)

    def forget(self, session: str) -> Json:
        """Remove a session's text from every tree. What other sessions share with it stays."""
        before, known = self._size(), False
        for store in self._stores():
            known |= _forget(store, session)
            _remove_set_aside(store)
        if not known:
            raise UserError(f"no session is named {session!r}; `qmlxctl cache ls` lists them")
        return self._freed(before)

    def _stores(self, keep_others: bool = True) -> Iterator[Store]:
        """Each tree in turn, the oldest first and the daemon's own last. Changes are flushed after each."""
        for path in sorted(self._folder.trees(), key=lambda path: path.stat().st_mtime):
            if self._active and path == self._active.path:
                continue
            if keep_others:
                store = Store(self._folder, path, None, 0)
                try:
                    yield store
                finally:
                    _require(store.close(), store)
            else:
                for file in our_files(path):
                    file.unlink(missing_ok=True)
            self._folder.remove_tree_if_empty(path)
        if self._active:
            self._flush(self._active)
            self._active.count_stale()
            yield self._active
            self._flush(self._active)
            self._active.count_stale()

    @staticmethod
    def _flush(store: Store) -> None:
        with store.changed:
            _require(store.writer.flush(60), store)

    def _freed(self, before: int) -> Json:
        return {"folder": str(self._folder.root), "freed_bytes": before - self._size(), "bytes": self._size()}

    def _size(self) -> int:
        return sum(size_of(path) for tree in self._folder.trees() for path in our_files(tree))


def sessions(store: Store) -> dict[str, Json]:
    """Each session's share of a tree. Bytes that several use count for the one that wrote them."""
    rows: dict[str, Json] = {}

    def row(session: str) -> Json:
        return rows.setdefault(session, {"session": session, "tokens": 0, "bytes": 0, "warm": False, "saved_at": 0})

    with store.changed:
        for record in store.tree.records():
            entry = row(record.meta.session)
            entry["bytes"] += record.size
            entry["saved_at"] = max(entry["saved_at"], record.meta.created)
        for conversation in sorted(store.policy.conversations.values(), key=lambda each: each.seen):
            held = [state for state, tier in conversation.states.items() if tier == Tier.LIVE]
            if held or conversation.key[0] in rows:
                entry, reached = row(conversation.key[0]), (conversation.reached or (0,))[0]
                entry["tokens"] = max((state.position for state in conversation.states), default=0)
                entry["warm"] = bool(held) and all(s.meta.kind != "pause" and s.position >= reached for s in held)
    return rows


def _require(flushed: bool, store: Store) -> None:
    if not flushed:
        raise UserError(f"cannot change the cache folder: {store.writer.error or 'the disk is too slow'}")


def _remove_set_aside(store: Store) -> None:
    for path in our_files(store.path):
        if path.suffix == ".bad" or path in store.damaged:
            path.unlink(missing_ok=True)


def _forget(store: Store, session: str) -> bool:
    with store.changed:
        own = [each for each in store.policy.conversations.values() if each.key[0] == session]
        if any(conversation.open for conversation in own):
            raise UserError(f"session {session!r} has an open request; cancel it first")
        records = list(store.tree.records())
        if not own and all(record.meta.session != session for record in records):
            return False
        store.epoch += 1
        for conversation in own:
            store.policy.forget(conversation)
        needs = _needs(store, records, session)
        for record in records:
            if not record.gone and record not in needs:
                store.remove(record)
        for record, (end, user) in needs.items():
            owner = user if user and record.meta.session == session else record.meta.session
            if (end, owner) != (record.meta.end, record.meta.session):
                store.rewrite(record, replace(record.meta, end=end, session=owner))
    return True


def _needs(store: Store, records: list[Record], session: str) -> dict[Record, tuple[int, str]]:
    """The records that other sessions need: up to which position, and a session that needs each."""
    needs: dict[Record, tuple[int, str]] = {}
    for segment in [record for record in reversed(records) if isinstance(record, Segment)]:
        uses = [(child.meta.start, needs[child][1]) for child in segment.children.values() if child in needs]
        uses += [(position, "") for position in segment.pins]
        for position, state in sorted(segment.states.items(), reverse=True):
            users = [state.meta.session, *(holder.key[0] for holder in store.policy.holders(state))]
            if state.shared or state.meta.kind == "prefix":
                users += [user for end, user in uses if end >= position]
            users = [user for user in users if user != session]
            if users or state.pins:
                needs[state] = position, next(iter(users), "")
                uses.append(needs[state])
        if uses:
            needs[segment] = max(uses)
    return needs
