"""Mistral's calls, which have no closing marker. Models before Mistral Small 3.2 write the second form.

[THINK]REASONING[/THINK][TOOL_CALLS]NAME[ARGS]{"KEY": "VALUE"}
[TOOL_CALLS][{"name": "NAME", "arguments": {"KEY": "VALUE"}}]

Ministral Reasoning thinks only if its system text says so. With thinking on, the template's default system text is
appended to the client's, as Mistral advises.
"""

from collections.abc import Collection
from dataclasses import replace

import regex

from qmlxd.core.formats.output_format import OutputFormat
from qmlxd.core.formats.template_adapter import INVISIBLE, ApplyTemplate, TemplateAdapter, without
from qmlxd.core.request import Json, Sampling
from qmlxd.reply.calls.literal_reader import OPEN_BRACE, LiteralCallReader
from qmlxd.reply.calls.matching import GAP, exactly
from qmlxd.reply.calls.reader import Steps
from qmlxd.reply.formats.base import FormatSpec, parser_for
from qmlxd.reply.grammar.call_grammar import SPACE, literal
from qmlxd.reply.grammar.json_calls import JsonArgumentsGrammar, JsonCallGrammar

_START = "[TOOL_CALLS]"
_CALL = exactly(_START)
_NAME = regex.compile(rf"[^\s\[{{]{{1,256}}(?={GAP}[\[{{])")
_CALL_ID = regex.compile(r"\[CALL_ID\]\w{1,64}(?=\W)")
_SYSTEM_TEXT = regex.compile(r"\[SYSTEM_PROMPT\](.*?)\[/SYSTEM_PROMPT\]", regex.DOTALL)
_ARGUMENTS = regex.compile(r"\[ARGS\]")


class MistralCallReader(LiteralCallReader):
    """Reads either form. An id that the model writes is dropped, since the API makes its own."""

    def read(self) -> Steps[None]:
        yield from self.expect(_CALL)
        name = yield from self.accept(_NAME)
        if not name:
            yield from self.read_json_calls()
            return
        yield from self.accept(_CALL_ID)
        yield from self.accept(_ARGUMENTS)
        yield from self.expect(OPEN_BRACE)
        yield from self.read_call(name[0])


class MistralCallGrammar(JsonArgumentsGrammar):
    """Holds a model to the first form."""

    separator = ""

    def call_opening(self, name: str) -> str:
        return f'{literal(_START + name)} ("[CALL_ID]" /[a-zA-Z0-9]{{9}}/)? "[ARGS]"'

    def any_opening(self, names: list[str]) -> str:
        return rf"{literal(_START)} ({' | '.join(map(literal, names))}) /[\[{{]/"


class MistralJsonCallGrammar(JsonCallGrammar):
    """Holds a model to the second form."""

    separator = '","'

    def block(self) -> tuple[str, str]:
        return f'{literal(_START)} " "? "["', '"]"'

    def whole_call(self, names: list[str]) -> str:
        return rf'" "? {self.up_to_last_brace(names)} /(, "id": "[a-zA-Z0-9]{{9}}")?\}}/'

    def closing(self) -> str:
        return f"{SPACE} /[,}}]/"

    def wrapper(self) -> str:
        return rf"/[\[,]/ {SPACE}"

    def call_sign(self) -> str:
        return f'{self.wrapper()} "{{"'

    def trigger(self) -> str:
        return r"[\[,]"


class MistralTemplateAdapter(TemplateAdapter):
    """Mistral's templates take reasoning only within the content, and some refuse an empty message."""

    renders_by_reply = True
    markers_stay_tokens = False

    def __init__(self, source: str = "") -> None:
        super().__init__(source)
        self._thinks = "[THINK]" in source
        self.sampling = Sampling(temperature=0.7, top_p=0.95) if self._thinks else Sampling(temperature=0.15)

    def thinking_instruction(self, apply: ApplyTemplate) -> str:
        """Return the template's default system text if it asks for thought. The model cards say to append it."""
        found = _SYSTEM_TEXT.search(apply([{"role": "user", "content": "?"}], None)) if self._thinks else None
        return found[1] if found and "[THINK]" in found[1] else ""

    def render(self, apply: ApplyTemplate, messages: list[Json], tools: list[Json] | None, options: Json) -> str:
        return apply([self._message(message) for message in messages], tools)

    def _message(self, message: Json) -> Json:
        reasoning = message.get("reasoning_content")
        message = without(message, "reasoning_content")
        if reasoning and self._thinks:
            return message | {"content": f"[THINK]{reasoning}[/THINK]{message['content']}"}
        if not message["content"] and "tool_calls" not in message:
            return message | {"content": INVISIBLE}
        return message


def _markers(template: str, added_tokens: Collection[str]) -> OutputFormat:
    thinks = "[THINK]" in added_tokens or "[THINK]" in template
    return OutputFormat(
        think_start="[THINK]" if thinks else "",
        think_end="[/THINK]" if thinks else "",
        switches=((r"\[THINK\]", True), (r"\[/THINK\]", False)) if thinks else (),  # it may think after some text
        call_start=_START,
        other_markup=("[ARGS]", "[CALL_ID]"),
    )


FORMAT = FormatSpec(
    name="mistral",
    in_template=lambda template: _START in template and "[ARGS]" in template,
    markers=_markers,
    parser=parser_for(MistralCallReader),
    grammar=MistralCallGrammar,
    template_adapter=MistralTemplateAdapter,
    mlx_lm_parsers=("mistral",),
)
JSON_FORMAT = replace(
    FORMAT,
    name="mistral_json",
    in_template=lambda template: _START in template,
    grammar=MistralJsonCallGrammar,
    mlx_lm_parsers=(),
)
