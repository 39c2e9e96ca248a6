"""Where a prefill stops to save."""

from hypothesis import given
from hypothesis import strategies as st

from qmlxd.scheduler.cache.placement import plan_checkpoints


@given(
    st.integers(0, 40_000), st.integers(1, 40_000), st.lists(st.integers(0, 9000), max_size=2), st.integers(0, 10**5)
)
def test_checkpoints_lie_between_the_restore_and_what_the_cache_can_keep(start, added, prefixes, max_cacheable):
    plan = plan_checkpoints(start, start + added, prefixes, 8192, max_cacheable)
    assert plan.pop(start + added) == "turn"
    assert all(start <= position <= max(min(start + added, max_cacheable), start) for position in plan)
    assert ("turn" in plan.values()) == (max_cacheable < start + added)
    assert sum(kind is not None for kind in plan.values()) <= 4 + added // 8192
