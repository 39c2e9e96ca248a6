"""Matching keeps what it has compiled, but no client can make it keep more and more."""

import regex

from qmlxd.reply.calls.matching import first_characters_of


def test_a_pattern_that_is_compiled_again_and_again_is_not_kept_each_time():
    for _ in range(200):
        regex.purge()  # as the patterns of LFM's parameter names, which clients choose, crowd others out
        assert first_characters_of((regex.compile("<call>"),), ()) == "<"
    assert first_characters_of.cache_info().currsize < 100
