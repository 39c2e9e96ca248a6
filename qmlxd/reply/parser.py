"""Generated text to reasoning, answer and tool-call events. Any cut of the text gives the same events."""

import regex

from qmlxd.dialect import Dialect
from qmlxd.events import Part, Reasoning, Text
from qmlxd.reply.calls import CUT, END, OPENING, BlockReader, QwenReader, Reader
from qmlxd.reply.stops import Stops
from qmlxd.request import Tool

_FENCE = regex.compile("(?<!`)```")
_BODY = regex.compile(r"\s*(?:<parameter=.*?</parameter>\s*)?</function>\s*(?:</tool_call>\s*)?", regex.DOTALL)


class Parser:
    """A Qwen call that stands where an example could (in the think block, in a code fence, or with no
    <tool_call> before it) is held back, and counts only if nothing but calls follows it to the end."""

    def __init__(
        self,
        dialect: Dialect,
        tools: list[Tool],
        stops: list[str],
        *,
        in_reasoning: bool = False,
        may_think: bool = False,
        continued: bool = False,
        one_call: bool = False,
        calls_in_reasoning: bool = True,
    ) -> None:
        self._dialect, self._tools, self._stops = dialect, {tool.name: tool for tool in tools}, Stops(stops)
        self.in_reasoning, self.may_think = in_reasoning, may_think
        self._one_call, self._calls_in_reasoning = one_call, calls_in_reasoning
        self.calls = 0
        self.unfinished_call = False
        self._text = ""  # not yet read
        self._reader: Reader | None = None
        self._doubtful = False  # `_text` starts with what may be calls
        self._after_call = self._enough = False
        self._started = continued  # the open block has text
        self._space = ""  # white space that is dropped if a call or the end of the think block follows
        self._recent, self._fenced = "\n", False
        markers = ["<"] if dialect.calls == "qwen" else [dialect.call_start[:1]]
        self._triggers = regex.compile(f"[{regex.escape(''.join([*markers, dialect.think_end[:1]]))}{END}{CUT}]")

    @property
    def stop(self) -> str | None:
        return self._stops.matched

    @property
    def done(self) -> bool:
        """Nothing more is wanted: a stop string matched, or the one call that was allowed is complete."""
        return self._enough or self.stop is not None

    @property
    def in_call(self) -> bool:
        return self._reader is not None

    def would_end_in_calls(self) -> bool:
        return self._doubtful and self._judge(self._text + END) is True

    def feed(self, text: str) -> list[Part]:
        out: list[Part] = []
        self._text += text
        while self._text and not self.done and self._advance(out):
            pass
        return out

    def finish(self, cut: bool) -> list[Part]:
        return self.feed(CUT if cut else END)

    def _advance(self, out: list[Part]) -> bool:
        """Take one step. False when more text is needed."""
        if self._reader:
            return self._read_call(self._reader, out)
        if self._after_call:
            rest = self._text.lstrip()
            if "</tool_call>".startswith(rest):
                return False
            self._text, self._after_call = rest.removeprefix("</tool_call>").lstrip(), False
            return True
        if self.may_think:
            return self._look_for_think_block()
        if self._dialect.calls == "none" and self._tools and not self.in_reasoning and self._text[0] not in (END, CUT):
            self._reader = BlockReader(self._dialect, [])
            return True
        trigger = self._triggers.search(self._text)
        if not trigger or trigger.start():
            self._prose(trigger.start() if trigger else len(self._text), out)
            return True
        if self._text[0] in (END, CUT):
            self._end_block(out, keep_space=not self.in_reasoning)
            self._text = ""
            return False
        return self._marker(out)

    def _look_for_think_block(self) -> bool:
        start, text = self._dialect.think_start, self._text.lstrip()
        if text.startswith(start):
            self._text, self.in_reasoning = text[len(start) :], True
        elif start.startswith(text):
            return False
        self.may_think = False
        return True

    def _marker(self, out: list[Part]) -> bool:
        text, dialect = self._text, self._dialect
        if self.in_reasoning:
            if text.startswith(dialect.think_end):
                self._end_block(out)
                self._text, self.in_reasoning = text[len(dialect.think_end) :], False
                return True
            if dialect.think_end.startswith(text):
                return False
        if self._tools and dialect.calls == "qwen":
            if (self._calls_in_reasoning or not self.in_reasoning) and (opened := self._open_qwen(out)) is not False:
                return bool(opened)
        elif self._tools and dialect.call_start and not self.in_reasoning:
            if text.startswith(dialect.call_start):
                self._end_block(out)
                self._text = text[len(dialect.call_start) :]
                self._reader = BlockReader(dialect, list(self._tools.values()))
                return True
            if dialect.call_start.startswith(text):
                return False
        self._prose(1, out)
        return True

    def _open_qwen(self, out: list[Part]) -> bool | None:
        """Whether a call starts here. None when that is not yet known."""
        if not (opening := OPENING.match(self._text, partial=True)):
            return False
        if opening.partial:
            return None
        after = self._text[opening.end() : opening.end() + 1]
        if not opening["wrapped"] and not self._recent.endswith("\n") and after != "\n":  # part of a sentence
            return False if after else None
        quoted = self._fenced or self._recent.endswith(("`", '"', "'"))
        if self.in_reasoning or quoted or not opening["wrapped"]:
            verdict = self._judge(self._text)
            self._doubtful = verdict is None
            if not verdict:
                return verdict
            if self.in_reasoning:  # a </think> between the calls and the end is no part of the answer
                self._text = regex.sub(rf"{regex.escape(self._dialect.think_end)}\s*{END}", END, self._text)
        self._end_block(out)
        self._text, self.in_reasoning = self._text[opening.end() :], False
        if not self.done:
            tool = self._tools.get(name := opening["name"].strip())
            self._reader = QwenReader(name, tool.parameters if tool else {}, out)
        return True

    def _judge(self, text: str) -> bool | None:
        """Whether `text` is whole calls to declared tools, and then the end."""
        think_end = self._dialect.think_end if self.in_reasoning else ""
        text, thought_over, after = text.partition(think_end) if think_end else (text, "", "")
        if thought_over:
            if after.strip() not in ("", END):
                return False
            text += END
        while text != END:
            if not (opening := OPENING.match(text, partial=True)):
                return None if any(tag.startswith(text) for tag in ("</tool_call>", think_end)) else False
            if opening.partial:
                return None
            if opening["name"].strip() not in self._tools:
                return False
            if not (body := _BODY.match(text, opening.end(), partial=True)) or body.partial:
                return None if body and not text.endswith((END, CUT)) else False
            text = text[body.end() :]
        return None if thought_over and END not in after else True

    def _read_call(self, reader: Reader, out: list[Part]) -> bool:
        self._text = reader.feed(self._text, out)
        if reader.finished:
            self._reader, self._after_call = None, True
            self.calls += reader.whole
            self.unfinished_call = isinstance(reader, QwenReader) and not reader.whole
            self._enough = self._one_call and reader.whole
        return reader.finished

    def _prose(self, length: int, out: list[Part]) -> None:
        text, self._text = self._text[:length], self._text[length:]
        recent = self._recent + text
        for fence in _FENCE.finditer(recent, max(len(self._recent) - 2, 0)):  # one opens only at the start of a line
            self._fenced = not self._fenced and recent[fence.start() - 1] == "\n"
        self._recent = recent[-4:]
        if not self._started:
            text = text.lstrip("\n")
            self._started = bool(text)
        self._emit(text if self.in_reasoning else self._stops.feed(text), out)
        if self.stop is not None:
            self._end_block(out, keep_space=True)

    def _emit(self, text: str, out: list[Part]) -> None:
        text = self._space + text
        shown = text.rstrip("\n")
        self._space = text[len(shown) :]
        if shown:
            out.append(Reasoning(shown) if self.in_reasoning else Text(shown))

    def _end_block(self, out: list[Part], keep_space: bool = False) -> None:
        self._emit(self._stops.flush(), out)
        if keep_space and self._space:
            out.append(Text(self._space))
        self._space, self._started, self._recent, self._fenced = "", False, "\n", False
