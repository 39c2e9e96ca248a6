"""Works out what a request demands of its reply, and writes that as Lark grammars for llguidance. Pure.

The branches of a tool's root union get a grammar each, and a token is allowed if any grammar allows it. In one grammar
they would compete: llguidance's lexer takes the longest match, so a string would win over an integer. Of a tool with
more than MAX_BRANCHES, only the name is enforced.
"""

from collections.abc import Iterator
from typing import NamedTuple

from msgspec import Struct
from msgspec.structs import replace

from qmlxd.core.errors import RequestError, refuse
from qmlxd.core.formats.output_format import OutputFormat
from qmlxd.core.request import Json, Request, Tool
from qmlxd.reply.arguments.branches import Branch, Schema
from qmlxd.reply.formats.registry import grammar_of
from qmlxd.reply.grammar import json_schema
from qmlxd.reply.grammar.call_grammar import CallGrammar, literal
from qmlxd.util.json_schema import check_depth, check_form

MAX_BRANCHES = 128  # of one tool
_ANY_ARGUMENTS = {"additionalProperties": True}
_BLANK_LINE = r"/\n{1,4}/?"
_ANY_TEXT = "/(?s:.*)/"


class Constraint(Struct):
    """A demand that the answer be JSON that fits `schema`, or calls to some of `tools`.

    With `from_opening`, the answer is free, and the grammars constrain one call to those tools from its opening tag.
    If there are `allowed_names`, a call that opens must go on with one of them.
    """

    schema: Json | None
    tools: list[Tool]
    several_calls: bool
    format_name: str
    call_start: str
    call_end: str
    from_opening: bool = False
    think_start: str = ""
    allowed_names: list[str] = []


class Lark(Struct):
    """Grammars in Lark's syntax, of which the text must fit at least one."""

    calls: list[str]
    other: str | None  # for a JSON answer, or for text that opens no constrained call
    next_calls: list[str]  # started after each call, so that the next may take any branch
    think_start: str | None  # for a model that opens its own think block, before any of the others applies
    unenforced: list[str]  # for the log, such as "read: pattern"

    @property
    def texts(self) -> list[str]:
        return self.calls if self.other is None else [*self.calls, self.other]


class _ToolBranch(NamedTuple):
    name: str
    schema: Schema
    branch: Branch


class _ArgumentRules(NamedTuple):
    names: list[str]  # of the tools
    rules: list[str]


def constraint_of(request: Request, output_format: OutputFormat) -> Constraint | None:
    """Work out a request's constraint. Return None if it has none that this format's grammar can enforce."""
    _check_names(request)
    if not request.needs_grammar or not (request.constrained or has_call_grammar(output_format)):
        return None
    choice = request.tool_choice
    tools = _callable_tools(request, output_format) if request.constrained else _strict_tools(request)
    return Constraint(
        schema=None if choice.mode == "required" else request.schema,
        tools=[Tool(tool.name, parameters=tool.parameters) for tool in tools],
        several_calls=request.constrained and choice.parallel and not choice.names and has_call_grammar(output_format),
        format_name=output_format.name,
        call_start=output_format.call_start,
        call_end=output_format.call_end,
        think_start=output_format.think_start if request.constrained else "",
        from_opening=not request.constrained,
        allowed_names=[] if request.constrained else request.allowed_names,
    )


def has_call_grammar(output_format: OutputFormat) -> bool:
    return output_format.has_calls and not output_format.library_parser


def _check_names(request: Request) -> None:
    declared = {tool.name for tool in request.tools}
    for name in request.tool_choice.names:
        if name not in declared:
            raise RequestError(
                f"`tool_choice` asks for a tool that is not in `tools`: {name!r:.80}", param="tool_choice"
            )


def _strict_tools(request: Request) -> list[Tool]:
    """List the strict tools that a free answer may call."""
    allowed = set(request.allowed_names)
    return [tool for tool in request.tools if tool.strict and (not allowed or tool.name in allowed)]


def _callable_tools(request: Request, output_format: OutputFormat) -> list[Tool]:
    """List the tools that a constrained answer may call, or refuse a `tool_choice` that cannot be met."""
    choice = request.tool_choice
    required = choice.mode == "required"
    tools = [tool for tool in request.tools if not choice.names or tool.name in choice.names]
    if required and not tools:
        raise RequestError("`tool_choice` asks for a tool that is not in `tools`", param="tool_choice")
    if not required and (choice.mode == "none" or not output_format.has_calls):
        tools = []
    if output_format.library_parser and 0 < len(tools) < len(request.tools):
        raise refuse("tool_choice", "this model's calls can be required, but not by name")
    if output_format.library_parser and tools and not output_format.call_start:
        raise refuse("tool_choice", "no grammar can start this model's calls")
    return [tool for tool in tools if tool.name not in request.withdrawn_tools]


def write(constraint: Constraint) -> Lark:
    """Write a constraint's grammars and check that they compile, or raise RequestError."""
    lark = _write(constraint)
    error = _first_error(lark)
    if error and constraint.tools:  # each tool's rules are sound, but together they are too many
        bare = [Tool(tool.name, parameters=_ANY_ARGUMENTS) for tool in constraint.tools]
        lark = _write(replace(constraint, tools=bare))
        lark.unenforced.append("every tool: all but its name")
        error = _first_error(lark)
    if error:
        raise RequestError(f"the schema cannot be enforced: {error.splitlines()[0]:.200}")
    return lark


def _first_error(lark: Lark) -> str:
    return next(filter(None, map(json_schema.compile_error, lark.texts)), "")


def _write(constraint: Constraint) -> Lark:
    unenforced: dict[str, set[str]] = {}
    grammar = grammar_of(constraint.format_name, constraint.call_start, constraint.call_end)
    other = None
    if constraint.schema is not None:
        answer = _answer_rule(constraint.schema)
        answer_start = grammar.answer_start if grammar else ""
        other = _grammar([f"start: {_BLANK_LINE} {answer_start} answer", f"answer: {answer.text}"])
        unenforced["the JSON schema"] = answer.unenforced

    calls: list[str] = []
    next_calls: list[str] = []
    if grammar and constraint.from_opening:
        calls, other = _opened_call_grammars(constraint, grammar, unenforced)
    elif constraint.tools and grammar:
        by_branch = list(_argument_rules(constraint, grammar, unenforced))
        calls, next_calls = _whole_call_grammars(grammar, by_branch, constraint.several_calls)
    elif constraint.tools:
        unenforced["every call"] = {"all but its start"}
        anything = "/(?s:.+)/ | <[*]>"  # text, or a special token
        calls.append(_grammar([f"start: {_BLANK_LINE} {literal(constraint.call_start)} ({anything})*"]))
    lines = [f"{owner}: {', '.join(sorted(keywords))}"[:200] for owner, keywords in unenforced.items() if keywords]
    think_start = _grammar(["start: THINK", rf"THINK: /\n{{0,2}}/ {literal(constraint.think_start)} {_ANY_TEXT}"])
    return Lark(calls, other, next_calls, think_start if constraint.think_start else None, lines)


def _answer_rule(schema: Json) -> json_schema.Rule:
    """Write the rule for a JSON answer, or refuse a schema that is malformed or that nothing fits."""
    check_depth(schema, "the JSON schema")
    check_form(schema, "the JSON schema")
    _, unsatisfiable, reason = json_schema.schema_error(schema).partition("Unsatisfiable schema: ")
    if unsatisfiable:
        raise RequestError(f"no value fits the JSON schema: {reason.splitlines()[0]:.200}")
    return json_schema.rule(schema, schema)


def _argument_rules(
    constraint: Constraint, grammar: CallGrammar, unenforced: dict[str, set[str]]
) -> Iterator[_ArgumentRules]:
    """Write the rules for each tool's first branch, then those for each one's second, and so on."""
    by_tool = [_branches(tool, unenforced.setdefault(tool.name, set())) for tool in constraint.tools]
    num_branches = sum(map(len, by_tool))
    for index in range(max(map(len, by_tool), default=0)):
        tools = [branches[index] for branches in by_tool if index < len(branches)]
        rules = []
        for n, tool in enumerate(tools):
            arguments = grammar.argument_rules(f"args{n}", tool.branch, tool.schema, num_branches)
            rules += arguments.text.split("\n")
            unenforced[tool.name] |= arguments.unenforced
        yield _ArgumentRules([tool.name for tool in tools], rules)


def _branches(tool: Tool, unenforced: set[str]) -> list[_ToolBranch]:
    check_depth(tool.parameters, f"the schema of the tool {tool.name!r:.80}")
    schema = Schema(tool.parameters)
    if len(schema.root_branches()) > MAX_BRANCHES:
        unenforced.add("all but its name")
        schema = Schema(_ANY_ARGUMENTS)
    return [_ToolBranch(tool.name, schema, branch) for branch in schema.root_branches()]


def _whole_call_grammars(
    grammar: CallGrammar, by_branch: list[_ArgumentRules], several_calls: bool
) -> tuple[list[str], list[str]]:
    """Write the grammars for an answer of nothing but calls, and those that may take over after a call."""
    before, after = grammar.block()
    more_calls = f"({grammar.separator} call)*" if several_calls else ""
    takes_over = several_calls and len(by_branch) > 1
    if takes_over:  # a grammar accepts after each call and each separator, which is how the end of one is found
        after = f"({after} | {grammar.separator})?" if grammar.separator else f"({after})?"

    def grammars(start: str) -> list[str]:
        start = f"start: {start} call {more_calls} {after}"
        return [_grammar([start, f"call: {grammar.whole_call(each.names)}", *each.rules]) for each in by_branch]

    separator = f"({grammar.separator})?" if grammar.separator else ""
    return grammars(f"{_BLANK_LINE} {before}"), grammars(separator) if takes_over else []


def _opened_call_grammars(
    constraint: Constraint, grammar: CallGrammar, unenforced: dict[str, set[str]]
) -> tuple[list[str], str]:
    """Write the grammars for a call that the model opens unprompted, and the one for text that opens no such call."""
    calls = [
        _grammar(_opened_call_rules(notation, each.names) + each.rules)
        for notation in [grammar, *grammar.alternatives()]
        for each in _argument_rules(constraint, notation, unenforced)
    ]
    strict = [tool.name for tool in constraint.tools]
    if only_named := sorted(set(constraint.allowed_names) - set(strict)):
        calls.append(_grammar(["start: NAMED", f"NAMED: ({grammar.any_opening(only_named)}) {_ANY_TEXT}"]))
    openings = [grammar.any_opening(strict)] if strict else []
    if constraint.allowed_names:
        openings.append(grammar.call_sign())
    return calls, _grammar(["start: FREE", f"FREE: /(?s:.+)/ & ~(({' | '.join(openings)}) {_ANY_TEXT})"])


def _opened_call_rules(grammar: CallGrammar, names: list[str]) -> list[str]:
    """Write the rules for one call, from its opening however that is spelt. Its last token may go on past its end."""
    any_tool = " | ".join(f"OPENING{n} args{n}" for n in range(len(names)))
    rules = [f"start: ({any_tool}) END", f"END: {grammar.closing()} {_ANY_TEXT}"]
    return rules + [f"OPENING{n}: {grammar.opening(name)}" for n, name in enumerate(names)]


def _grammar(rules: list[str]) -> str:
    return "\n".join([json_schema.HEADER, *dict.fromkeys(rules)])
