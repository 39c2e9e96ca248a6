"""Reads one of Qwen's calls as it is generated, and repairs the mistakes that quantised models make.

    <tool_call>
    <function=NAME>
    <parameter=KEY>
    VALUE
    </parameter>
    </function>
    </tool_call>

Nothing in a value is escaped, so a tag ends it only when the right structure follows. Closing tags are gathered
into a row, repeats and strays with them, and the first lexeme after the row decides. The first line that fits holds.

    Closing tags         Then                                  The value
    -------------------  ------------------------------------  -----------------------------------------------
    none                 a parameter tag                       ends if the tag starts a line, names a declared
                                                               parameter not yet given, and is not inside a
                                                               quoted <function=...>
    any                  the end of the turn                   ends, and so does the call
    in a quoted call     anything                              goes on, unless the quoted call proves to be
                                                               unfinished (InQuotedCall). A quoted call that is
                                                               indented or in a sentence takes no closing tag
                                                               that starts a line
    </parameter>         a key that was given                  goes on; a copy of the same value is dropped
                                                               (SecondCopy)
    </parameter>         a declared key                        ends, unless both tags prove to be part of a
                                                               line (InSentence) or of a quoted parameter
                                                               (InQuotedParameter)
    </parameter>         another key                           the same, if the closing tag starts a line
    </parameter>         the output limit                      ends; the call does only after all three tags
    any                  <tool_call>                           ends with the call, unless its real end turns up
                                                               later (AfterCall)
    </function> or       text                                  the same, if they start a line or follow
      </tool_call>                                             </parameter>
    anything else                                              goes on

What has been sent cannot be taken back, so tags that may end the call are held until something settles it: at the
latest, the end of the turn.
"""

from enum import Enum, auto

from msgspec.structs import replace

from qmlxd.core.events import CallStart
from qmlxd.core.request import Tool
from qmlxd.reply.arguments.call_object import name_and_arguments
from qmlxd.reply.calls.base import CallReader, ParseOutcome
from qmlxd.reply.formats.qwen_xml import closers, json_call, lexer
from qmlxd.reply.formats.qwen_xml.arguments import TaggedArgumentWriter, Value
from qmlxd.reply.formats.qwen_xml.json_call import ObjectScanner, Scan
from qmlxd.reply.formats.qwen_xml.lexer import Form, Lexeme, LexemeKind
from qmlxd.reply.formats.qwen_xml.lookahead import (
    AfterCall,
    InQuotedCall,
    InQuotedParameter,
    InSentence,
    Lookahead,
    SecondCopy,
    Verdict,
)
from qmlxd.reply.formats.qwen_xml.openings import Opening
from qmlxd.reply.text_buffer import TextBuffer


class CallState(Enum):
    """Where the reader is within a call."""

    JSON_CALL = auto()  # in an object that stands in place of the function tag
    BEFORE_PARAMETER = auto()
    JSON_ARGUMENTS = auto()  # in an object that stands in place of the parameter tags
    VALUE = auto()
    CLOSERS = auto()  # in a row of closing tags after some of a value
    LOOKING_AHEAD = auto()  # past such a row, to learn whether it was quoted
    AFTER_FUNCTION = auto()  # only </tool_call> is missing


class Qwen3XmlCallReader(CallReader):
    """Reads one call, lexeme by lexeme, from the opening that the parser has found."""

    _arguments: TaggedArgumentWriter  # once the tool's name is known
    _value: Value  # the newest
    _lookahead: Lookahead  # while LOOKING_AHEAD

    def __init__(self, opening: Opening, buffer: TextBuffer, tools: dict[str, Tool]) -> None:
        super().__init__()
        self.name = opening.name
        self.skipped_text = False  # something other than tags stood outside the values
        self._buffer = buffer
        self._tools = tools
        self._opening = buffer.take(opening.length)
        self._num_backticks_due = 3 if opening.fenced else 0
        self._object = ObjectScanner()
        self._row: list[Lexeme] = []  # closing tags and white space that may end the value
        self._ahead: list[Lexeme] = []  # what has been seen after them
        self._copies: list[Lexeme] = []  # repeated parameters, which are dropped if the value ends here
        self._untagged: list[str] = []  # what follows the function tag, while no parameter has
        self._after_closer = False
        self._is_strict = False
        self._state = CallState.JSON_CALL
        if opening.name is not None:
            self._start(opening.name)
            self._state = CallState.BEFORE_PARAMETER

    @property
    def is_closed(self) -> bool:
        """Whether the text so far ends with this call's own </function> or </tool_call>."""
        if self._state is CallState.LOOKING_AHEAD and isinstance(self._lookahead, AfterCall):
            return self._after_closer and self._lookahead.after_call.only_calls
        return self._after_closer

    @property
    def is_doubtful(self) -> bool:
        return self.skipped_text or (self.name is not None and self.name not in self._tools)

    @property
    def may_have_ended(self) -> bool:
        """Whether a call that opened here would be the next one, and no example in a value."""
        if self._state is CallState.LOOKING_AHEAD:
            return isinstance(self._lookahead, AfterCall)
        return self._state not in (CallState.VALUE, CallState.CLOSERS, CallState.JSON_CALL, CallState.JSON_ARGUMENTS)

    def step(self) -> bool:
        """Read one lexeme. Return False when more text is needed."""
        if self._state in (CallState.JSON_CALL, CallState.JSON_ARGUMENTS):
            return self._in_json()
        lexeme = lexer.take(self._buffer)
        if lexeme is None:
            return False
        match self._state:
            case CallState.BEFORE_PARAMETER:
                self._before_parameter(lexeme)
            case CallState.VALUE if lexeme.kind in lexer.REPLY_ENDS:
                self._value.break_off(lexeme.text[:-1])
                self._cut_short(lexeme)
            case CallState.VALUE if self._is_strict:
                self._in_strict_value(lexeme)
            case CallState.VALUE:
                self._in_value(self._as_closer_if_misnamed(lexeme))
            case CallState.CLOSERS:
                self._in_closers(lexeme)
            case CallState.LOOKING_AHEAD:
                self._look_ahead(self._as_closer_if_misnamed(lexeme))
            case CallState.AFTER_FUNCTION:
                self._after_function(lexeme)
        # Any other lexeme that finishes the call is not part of it.
        if self.outcome is ParseOutcome.READING or lexeme.kind is LexemeKind.CALL_END:
            self._record_closer(lexeme)
        return True

    def _record_closer(self, lexeme: Lexeme) -> None:
        if lexeme.kind in (LexemeKind.FUNCTION_END, LexemeKind.CALL_END):
            self._after_closer = True
        elif lexeme.kind not in lexer.CLOSERS_AND_SPACE:
            self._after_closer = False

    # Outside the values

    def _start(self, name: str) -> None:
        self.name = name
        self.parts.append(CallStart(name))
        tool = self._tools.get(name) or Tool(name)
        self._is_strict = tool.strict
        self._arguments = TaggedArgumentWriter(tool, self.parts)

    def _before_parameter(self, lexeme: Lexeme) -> None:
        if self._opens_new_parameter(lexeme):
            self._open_value(lexeme)
        elif lexeme.kind is LexemeKind.FUNCTION_END:
            self._add_untagged_value()
            self._state = CallState.AFTER_FUNCTION
        elif lexeme.kind is LexemeKind.CALL_END:
            self._close()
        elif lexeme.kind is LexemeKind.LIMIT:
            self._cut_short(lexeme)
        elif lexeme.kind is LexemeKind.TURN_END or self._opens_next_call(lexeme):
            self._close_before(lexeme)
        elif self._opens_json_arguments(lexeme):
            lexer.put_back(self._buffer, [lexeme])
            self._state = CallState.JSON_ARGUMENTS
        elif lexeme.kind is not LexemeKind.FUNCTION:
            self._untagged.append(lexeme.text)
            self.skipped_text |= lexeme.kind not in lexer.CLOSERS_AND_SPACE

    def _opens_json_arguments(self, lexeme: Lexeme) -> bool:
        if self._arguments.given or (self._arguments.only_string and self.skipped_text):
            return False
        return lexeme.text.startswith("{") and self._object.scan is Scan.OPEN

    def _add_untagged_value(self) -> None:
        """Take text with no parameter tag for the value of a tool's only string, as models write a patch."""
        key = self._arguments.only_string
        if key and self.skipped_text and not self._arguments.given and self._object.scan is Scan.OPEN:
            text = "".join(self._untagged).removeprefix("\n").removesuffix("\n")
            self._arguments.add_object({key: text})

    def _after_function(self, lexeme: Lexeme) -> None:
        if self._opens_new_parameter(lexeme):  # the </function> came too early
            self._open_value(lexeme)
        elif lexeme.kind is LexemeKind.CALL_END:
            self._close()
        elif lexeme.kind is LexemeKind.LIMIT:
            self._cut_short(lexeme)
        elif self._num_backticks_due and lexeme.text.startswith("`"):
            self._num_backticks_due -= 1
            self._buffer.put_back(lexeme.text[1:])
        elif lexeme.kind not in lexer.CLOSERS_AND_SPACE and not lexeme.text.startswith("}"):
            self._close_before(lexeme)

    def _opens_new_parameter(self, lexeme: Lexeme) -> bool:
        if lexeme.kind is not LexemeKind.PARAMETER:
            return False
        key = self._arguments.key_of(lexeme)
        return bool(key) and key not in self._arguments.given

    def _opens_next_call(self, lexeme: Lexeme) -> bool:
        if lexeme.kind is LexemeKind.FUNCTION:
            written_twice = lexer.unquoted(lexeme.name) == self.name and not self._arguments.given
            return not written_twice
        return lexeme.kind is LexemeKind.CALL

    def _close(self) -> None:
        self._arguments.close(self.skipped_text)
        self.outcome = ParseOutcome.WHOLE

    def _close_before(self, lexeme: Lexeme) -> None:
        lexer.put_back(self._buffer, [lexeme])
        self._close()

    def _cut_short(self, reply_end: Lexeme) -> None:
        self._buffer.put_back(reply_end.text[-1])
        self.outcome = ParseOutcome.CUT_SHORT

    # JSON in place of tags

    def _in_json(self) -> bool:
        if not self._buffer.peek():
            return False
        self._object.step(self._buffer)
        if self._object.scan is Scan.OPEN:
            return True
        if self._state is CallState.JSON_CALL:
            self._end_json_call()
        else:
            self._end_json_arguments()
        return True

    def _end_json_call(self) -> None:
        try:
            name, arguments = name_and_arguments(self._object.members())
        except ValueError:
            self._buffer.put_back(self._opening + self._object.text)
            self.outcome = ParseOutcome.NO_CALL
            return
        self._start(name)
        self._arguments.add_object(arguments)
        self._state = CallState.AFTER_FUNCTION

    def _end_json_arguments(self) -> None:
        if self._object.scan is Scan.CUT_SHORT:
            self.outcome = ParseOutcome.CUT_SHORT
            return
        assert self.name is not None
        try:
            arguments = json_call.arguments_in_function(self._object.members(), self.name, self._arguments.declared)
        except ValueError:
            self.skipped_text = True
            self._state = CallState.BEFORE_PARAMETER
            return
        self._arguments.add_object(arguments)
        self._state = CallState.AFTER_FUNCTION

    # In a value

    def _open_value(self, tag: Lexeme) -> None:
        self._value = self._arguments.open_value(tag)
        self._state = CallState.VALUE

    def _as_closer_if_misnamed(self, lexeme: Lexeme) -> Lexeme:
        """Treat </param> or </KEY> at the start of a line as </parameter>, as models mean it."""
        if lexeme.kind is not LexemeKind.OTHER_END or not lexeme.starts_line:
            return lexeme
        if lexeme.name in self._value.other_closers:
            return replace(lexeme, kind=LexemeKind.PARAMETER_END)
        return lexeme

    def _in_value(self, lexeme: Lexeme) -> None:
        if lexeme.kind in lexer.OWN_CLOSERS:
            # A well-formed call has a newline of its own before the closing tag, even after an empty value.
            self._row = [replace(lexeme, starts_line=lexeme.starts_line and not self._value.is_empty)]
            self._state = CallState.CLOSERS
        elif self._ends_value_by_itself(lexeme):
            self._end_value([lexeme])
        else:
            self._keep_as_text([lexeme])

    def _in_strict_value(self, lexeme: Lexeme) -> None:
        """Read a value as its grammar does, so that no text of it becomes a parameter that the grammar never saw."""
        if lexeme.kind is LexemeKind.PARAMETER_END and lexeme.form is Form.WELL_FORMED and lexeme.starts_line:
            self._end_value([lexeme])
        else:
            self._keep_as_text([lexeme])

    def _ends_value_by_itself(self, lexeme: Lexeme) -> bool:
        if lexeme.kind is not LexemeKind.PARAMETER or lexeme.form is Form.XML:
            return False
        return lexeme.starts_line and self._arguments.awaits(lexeme) and not self._value.open_tags.in_function

    def _in_closers(self, lexeme: Lexeme) -> None:
        if lexeme.kind in lexer.CLOSERS_AND_SPACE:
            self._row.append(lexeme)
            return
        start = closers.ending_start(self._row, lexeme, self._value)
        self._keep_as_text(self._row[:start])
        self._row = self._row[start:]
        self._value.open_tags.close_inline_examples(self._row[0])
        self._ahead = [lexeme]
        judgement = self._judge_row(lexeme)
        if isinstance(judgement, Verdict):
            self._apply(judgement)
        else:
            self._lookahead = judgement
            self._state = CallState.LOOKING_AHEAD
            self._apply(judgement.feed(lexeme))

    def _judge_row(self, follower: Lexeme) -> Verdict | Lookahead:
        """Decide whether the row of closing tags ends the value, by the table in this module's docstring.

        Return a Lookahead if only later text can tell.
        """
        kinds = closers.kinds(self._row)
        if follower.kind is LexemeKind.TURN_END:
            return Verdict.ENDED
        if follower.kind is LexemeKind.PARAMETER and LexemeKind.CALL_END not in kinds:
            return self._judge_before_parameter(follower)
        if self._row_is_in_quoted_call():
            return self._judge_in_quoted_call(follower)
        if follower.kind is LexemeKind.LIMIT:
            distinct = set(kinds)
            is_well_formed_so_far = distinct == set(closers.WELL_FORMED_ENDING[: len(distinct)])
            return Verdict.ENDED if is_well_formed_so_far else Verdict.QUOTED
        if follower.kind is LexemeKind.CALL or lexer.may_end_call_before_text(self._row):
            return AfterCall(self._row, self._value, self._arguments)
        return Verdict.QUOTED

    def _judge_in_quoted_call(self, follower: Lexeme) -> Verdict | Lookahead:
        kinds = closers.kinds(self._row)
        closes_call = LexemeKind.FUNCTION_END in kinds or LexemeKind.CALL_END in kinds
        if closes_call and (LexemeKind.PARAMETER_END in kinds or follower.kind is LexemeKind.CALL):
            return InQuotedCall(self._row, self._value, self._arguments)
        return Verdict.QUOTED

    def _judge_before_parameter(self, tag: Lexeme) -> Verdict | Lookahead:
        key = self._arguments.key_of(tag)
        kinds = closers.kinds(self._row)
        if kinds[0] is not LexemeKind.PARAMETER_END or not key:
            return Verdict.QUOTED
        if key in self._arguments.given:
            first = self._arguments.written_as_tags.get(key)
            if first and not self._value.open_tags.num_calls:
                return SecondCopy(first)
            return Verdict.QUOTED
        if not self._may_be_next_parameter(tag):
            return Verdict.QUOTED
        if self._row_is_in_quoted_call():
            return InQuotedCall(self._row, self._value, self._arguments)
        if self._are_in_mid_line(tag):
            return InSentence()
        if self._value.open_tags.in_parameter_block:
            return InQuotedParameter()
        return Verdict.ENDED

    def _may_be_next_parameter(self, tag: Lexeme) -> bool:
        closer = self._row[0]
        is_declared = self._arguments.key_of(tag) in self._arguments.declared
        if tag.form is Form.XML:
            return is_declared and tag.starts_line and not self._value.open_tags.in_parameter
        if closer.form is Form.MALFORMED or LexemeKind.FUNCTION_END in closers.kinds(self._row):
            return is_declared and tag.starts_line
        if is_declared or not self._arguments.declared:
            return True
        return closer.starts_line and not self._value.open_tags.num_calls

    def _are_in_mid_line(self, tag: Lexeme) -> bool:
        """Whether the closing tag and this tag share a line with text, in a call that gives its tags their own."""
        has_line_break = self._row[0].starts_line or tag.starts_line or tag.text.endswith("\n")
        return self._value.on_own_lines and not has_line_break

    def _row_is_in_quoted_call(self) -> bool:
        open_tags = self._value.open_tags
        first = self._row[0].kind
        return open_tags.num_calls > 0 or (first is not LexemeKind.PARAMETER_END and open_tags.closed_by(first))

    def _look_ahead(self, lexeme: Lexeme) -> None:
        self._ahead.append(lexeme)
        self._apply(self._lookahead.feed(lexeme))

    def _apply(self, verdict: Verdict) -> None:
        """End the value, or return the held lexemes to it, as the verdict says."""
        match verdict:
            case Verdict.ENDED:
                self._end_value(self._row + self._ahead)
            case Verdict.QUOTED:
                # Only the last lexeme, and closing tags just before it, can still end the value. Reading
                # the rest again would take quadratic time.
                again = closers.trailing_row(self._ahead[:-1])
                self._keep_as_text(self._row + self._ahead[:again])
                lexer.put_back(self._buffer, self._ahead[again:])
                self._state = CallState.VALUE
            case Verdict.REPEATED:
                self._copies += self._row + self._ahead[:-1]
                lexer.put_back(self._buffer, self._ahead[-1:])
                self._state = CallState.VALUE

    def _keep_as_text(self, lexemes: list[Lexeme]) -> None:
        """Add lexemes to the value. Any repeated parameters before them were its text after all."""
        if not lexemes:
            return
        for lexeme in self._copies + lexemes:
            self._value.add(lexeme)
        self._copies = []

    def _end_value(self, rest: list[Lexeme]) -> None:
        """Close the value, and put back the lexemes that were read past it."""
        self._arguments.end_text()
        self._copies = []
        lexer.put_back(self._buffer, rest)
        self._state = CallState.BEFORE_PARAMETER
