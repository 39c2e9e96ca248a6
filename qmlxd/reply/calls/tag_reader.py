"""Reads arguments that stand between tags, where nothing is escaped. Qwen's have a reader of their own.

A value may hold the format's own tags, so its closing tag ends it only if the right structure follows:

    After the closing tag    The value
    -----------------------  ------------------------------------------------------------------------------
    the end of the turn      ends
    a new key's tag          ends. If the closing tag belongs to a parameter that the value quotes, the key
                             must be declared, and no real end may follow
    the call's closing tag   ends, unless a real end follows soon, and before the next call. After a quoted
                             parameter, a real end counts however late it comes
    anything else            goes on

A real end is a closing tag that no parameter's tag has opened, and that one of the two other tags follows. Text is held
back while one is looked for. A grammar cannot look that far, so under one none is looked for.
"""

from typing import ClassVar

import regex

from qmlxd.reply.arguments.writer import Spelling
from qmlxd.reply.calls.literal_reader import CLOSE_BRACE, OPEN_BRACE, LiteralCallReader
from qmlxd.reply.calls.matching import NEVER, Match, Pattern
from qmlxd.reply.calls.reader import MalformedError, OutputLimitError, Steps

_MAX_LOOKAHEAD = 1000  # characters after a call that are held back in case they belong to its last value


class TagCallReader(LiteralCallReader):
    """Reads a block of calls whose tags the subclass gives. `call` has the group `name`, and `parameter` has `key`."""

    block: ClassVar[Pattern] = NEVER
    block_end: ClassVar[Pattern] = NEVER
    call: ClassVar[Pattern]
    call_end: ClassVar[Pattern]
    parameter: ClassVar[Pattern]
    value_end: ClassVar[Pattern]
    other_opener: ClassVar[Pattern] = NEVER  # a tag of other XML that `value_end` closes too

    _real_end = 0  # the position in the reply of the last real end that was found

    def read(self) -> Steps[None]:
        yield from self.accept(self.block)
        while found := (yield from self.accept(self.call)):
            self.start_call(found["name"])
            yield from self._read_parameters()
            if not ((yield from self.accept(self.call_end)) or (yield from self.at_turn_end())):
                raise MalformedError
            self.end_call()
        yield from self.accept(self.block_end)

    def open_value(self, parameter: Match) -> Steps[Spelling]:
        """Read what stands between a parameter's tag and its value, and tell how the value is spelt."""
        yield from ()
        return Spelling.BARE

    def _read_parameters(self) -> Steps[None]:
        if (yield from self.accept(OPEN_BRACE)):  # GLM and DeepSeek sometimes write JSON in place of the tags
            yield from self.read_items(CLOSE_BRACE, self.read_argument)
            return
        while found := (yield from self.accept(self.parameter)):
            spelling = yield from self.open_value(found)
            self.arguments.open_text(found["key"], spelling)
            yield from self._read_text()
            self.arguments.end_text()
        if not self.arguments.given and not (yield from self.look(self.call_end)):
            raise MalformedError  # a name alone may be a word of a sentence

    def _read_text(self) -> Steps[None]:
        while True:
            start = self.mark()
            if not (yield from self.take_until(self.value_end, self.arguments.add_text)):
                raise MalformedError
            is_quoted = any(opener.search(self.text_since(start)) for opener in (self.parameter, self.other_opener))
            closer = yield from self.expect(self.value_end)
            if self.position >= self._real_end:
                after_closer = self.mark()
                try:
                    is_end = yield from self._ends_value(is_quoted)
                except OutputLimitError:
                    is_end = not is_quoted
                self.between_calls = False
                self.after_closer = False
                self.rewind(after_closer)
                if is_end:
                    return
            self.arguments.add_text(closer[0])

    def _ends_value(self, is_quoted: bool) -> Steps[bool]:
        """Look past a closing tag. `is_quoted` says that the value has opened a parameter since the last one."""
        tag = yield from self._tag_after_value()
        if not tag:
            return (yield from self.at_turn_end())
        if tag.re is self.parameter:
            if tag["key"] in self.arguments.given or (is_quoted and tag["key"] not in self.arguments.declared):
                return False
            return self.follows_grammar or not (is_quoted and (yield from self._real_end_follows(num_open=1)))
        if self.follows_grammar:
            return True
        self.between_calls = not is_quoted
        self.after_closer = True
        yield from self.accept(self.block_end)
        yield from self.skip_space()
        self.after_closer = False
        return not (yield from self._real_end_follows(num_open=0, only_soon=not is_quoted))

    def _tag_after_value(self) -> Steps[Match | None]:
        return (yield from self.accept(self.parameter)) or (yield from self.match(self.call_end))

    def _real_end_follows(self, num_open: int, only_soon: bool = False) -> Steps[bool]:
        """Look for a real end. `num_open` counts the parameters that have opened since the tag in question."""
        opener = self.call if only_soon else regex.compile(f"{self.parameter.pattern}|{self.other_opener.pattern}")
        either = regex.compile(f"{opener.pattern}|{self.value_end.pattern}")
        while (yield from self.take_until(either, max_length=_MAX_LOOKAHEAD if only_soon else float("inf"))):
            if not (yield from self.match(self.value_end)):
                if only_soon:
                    return False
                yield from self.expect(opener)
                num_open += 1
            elif num_open:
                num_open -= 1
            else:
                end = self.position
                if (yield from self._tag_after_value()):
                    self._real_end = end
                    return True
        return False
