"""Where a prefill stops to save. Pure."""

from qmlxd.store.record import StateKind
from qmlxd.store.tree import SEGMENT_TOKENS

Marks = dict[int, StateKind | None]  # None saves the KV alone


def smallest_gain(spacing: int) -> int:
    """Fewer tokens than this are not worth a state of their own."""
    return max(32, spacing // 16)


def plan_marks(start: int, tail: int, prefixes: list[int], spacing: int | None, reach: int) -> Marks:
    """For a prefill that begins at `start`. `spacing` is None for a model with no state.

    Nothing is saved beyond `reach`, the longest prefix that the cache can keep.
    """
    turn = max(start, tail) if reach >= tail else reach if reach - start >= (spacing or 1) else start
    marks: Marks = {}
    for position in range((start // SEGMENT_TOKENS + 1) * SEGMENT_TOKENS, turn, SEGMENT_TOKENS):
        if position - start >= SEGMENT_TOKENS // 2:
            wanted = spacing and position % spacing == 0 and turn - position >= spacing // 2
            marks[position] = "interval" if wanted else None
    if spacing:
        last = start
        for position in sorted(prefixes):
            if position - last >= smallest_gain(spacing) and position < turn:
                marks[last := position] = "prefix"
    marks[turn] = "turn"
    return marks


def add_branch(marks: Marks, start: int, fork: int, shared: bool, spacing: int) -> None:
    """Save a state where this prompt leaves a known one: a third may leave there too."""
    gain = smallest_gain(spacing)
    near = [position for position, kind in marks.items() if kind == "prefix" and 0 <= fork - position < gain]
    position = max(near, default=fork)
    if position - start >= gain and position < max(marks):
        marks[position] = "branch" if shared else "prefix"
