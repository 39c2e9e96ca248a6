"""Translates the tools of a /v1/responses request, and maps them to the names by which the model knows them."""

from collections import Counter
from typing import Annotated, Any, NamedTuple

from msgspec import Struct

from qmlxd.api import unused, vendor_tools
from qmlxd.api.fields import IfValid, LenientStruct
from qmlxd.api.http.body import MAX_TOOLS, too_large
from qmlxd.core.errors import RequestError
from qmlxd.core.request import Json, Tool
from qmlxd.util import jsontext

_SEARCH = "tool_search"
_SEARCH_DESCRIPTION = "Find more tools. The tools that it returns can then be called."
_SEARCH_PARAMETERS = {"type": "object", "properties": {"query": {"type": "string"}}, "required": ["query"]}
_RAW_INPUT = {"type": "object", "properties": {"input": {"type": "string"}}, "required": ["input"]}
_NAMED_CALL_ITEMS = {"function": "function_call", "custom": "custom_tool_call"}
_BUILT_IN = (_SEARCH, *vendor_tools.OPENAI)  # their type is their name
NAMESPACE_DESCRIPTION = "tools.namespace.description"
CLIENT_TYPES = (*_NAMED_CALL_ITEMS, *_BUILT_IN)


class _Environment(LenientStruct):
    """Where a shell runs."""

    type: str = "local"
    skills: Annotated[Any, IfValid(list[Json])] = None


class ResponsesTool(LenientStruct):
    type: str = "function"
    name: str = ""
    description: str | None = None
    parameters: Json | None = None
    format: Json | None = None
    tools: tuple["ResponsesTool", ...] = ()
    execution: str | None = None
    defer_loading: bool | None = None
    strict: Annotated[Any, IfValid(bool)] = None
    output_schema: Annotated[Any, IfValid(Json)] = None
    allowed_callers: Any = None
    environment: Annotated[Any, IfValid(_Environment | str)] = None

    @property
    def is_run_by_the_client(self) -> bool:
        if self.type == _SEARCH:
            return self.execution == "client"
        is_local = not isinstance(self.environment, _Environment) or self.environment.type == "local"
        return self.type in CLIENT_TYPES and is_local and vendor_tools.is_called_directly(self.allowed_callers)

    @property
    def is_hosted(self) -> bool:
        return self.type != "namespace" and not self.is_run_by_the_client


class DeclaredTool(NamedTuple):
    """A tool as the client knows it."""

    name: str
    namespace: str | None = None
    called_as: str = "function_call"  # the type of its calls' items

    @property
    def is_built_in(self) -> bool:
        return self.called_as not in _NAMED_CALL_ITEMS.values()


class ToolReference(Struct):
    """Points at a tool, or at all of a namespace's."""

    type: str = "function"
    name: str = ""
    namespace: str | None = None


SEARCH = DeclaredTool(_SEARCH, None, "tool_search_call")


class BuiltInCallShape(NamedTuple):
    """How a built-in tool's call stands in its item."""

    id_prefix: str
    field: str  # holds the arguments
    opening: Json  # stands there until the call is whole
    defaults: Json  # members that the item needs, and that the model need not write
    other_fields: Json

    def written(self, arguments: Json) -> Json:
        """Take the members that the model did not write out of an item's arguments."""
        return {key: value for key, value in arguments.items() if value not in (None, self.defaults.get(key))}


_EXEC = {"type": "exec", "command": [], "env": {}}
_SHELL: Json = {"commands": [], "timeout_ms": None, "max_output_length": None}
BUILT_IN_CALLS = {
    "tool_search_call": BuiltInCallShape("tsc_", "arguments", {}, {}, {"execution": "client"}),
    "shell_call": BuiltInCallShape("sh_", "action", _SHELL, _SHELL, {"environment": None}),
    "local_shell_call": BuiltInCallShape("lsh_", "action", _EXEC, _EXEC, {}),
    "apply_patch_call": BuiltInCallShape("apc_", "operation", {"type": "update_file", "path": "", "diff": ""}, {}, {}),
}


class ToolRegistry:
    """Maps between the client's tools and the model's, leaving out hosted ones.

    A namespace's tools keep their own names, unless two share one. `defer_loading` counts only if the request has a
    `tool_search` that the client runs.
    """

    def __init__(self, wire: list[ResponsesTool]) -> None:
        self.withdrawn: set[str] = set()  # by a `configuration_update`
        self._tools: dict[str, Tool] = {}
        self._declared: dict[str, DeclaredTool] = {}
        self._names: dict[DeclaredTool, str] = {}
        if any(tool.type == "namespace" and tool.description for tool in wire):  # a template has no place for it
            unused.left_out.record([NAMESPACE_DESCRIPTION])
        flat = _flatten(wire)
        uses = Counter(declared.name for declared, _ in flat)
        can_search = any(declared == SEARCH for declared, _ in flat)
        for declared, tool in flat:
            name = _qualified(declared) if uses[declared.name] > 1 else declared.name
            self._add(name, declared, tool, deferred=can_search and bool(tool.defer_loading))

    @property
    def tools(self) -> list[Tool]:
        return list(self._tools.values())

    def add_from_history(self, wire: list[ResponsesTool], redefine: bool = False) -> str:
        """Make tools that turn up in the history callable, and return the text that shows them there.

        They rename no earlier tool, so the prompt before them stays. With `redefine`, they replace their namesakes.
        """
        lines = [f"[{tool.name}] {tool.description}" for tool in wire if tool.type == "namespace" and tool.description]
        for declared, tool in _flatten(wire):
            name = self._names.get(declared)
            if name is None:
                name = _qualified(declared) if declared.name in self._tools else declared.name
                self._add(name, declared, tool, deferred=True)
            elif redefine:
                self._add(name, declared, tool, self._tools[name].deferred)
            self.withdrawn.discard(name)
            lines.append(jsontext.dumps(_translate(name, declared, tool, deferred=True).spec()))
        unused.left_out.record(hosted_types(wire))
        return "\n".join(lines)

    def callable_names(self) -> set[str]:
        return self._tools.keys() - self.withdrawn

    def selected_by(self, reference: ToolReference) -> list[str]:
        """List the model's names for what a reference points at. A hosted tool has none."""
        if reference.type == "namespace":
            return [name for tool, name in self._names.items() if tool.namespace == reference.name]
        if reference.type not in CLIENT_TYPES:
            unused.left_out.record([reference.type])
            return []
        return [self.name_of(_identify(reference.type, reference.name, reference.namespace))]

    def name_of(self, declared: DeclaredTool) -> str:
        return self._names.get(declared, declared.name)

    def declared_as(self, name: str) -> DeclaredTool:
        return self._declared.get(name) or DeclaredTool(name)

    def _add(self, name: str, declared: DeclaredTool, tool: ResponsesTool, deferred: bool) -> None:
        self._tools[name] = _translate(name, declared, tool, deferred)
        self._declared[name] = declared
        self._names[declared] = name


def _identify(kind: str, name: str, namespace: str | None) -> DeclaredTool:
    """Identify a tool by its type, name and namespace."""
    if kind in _BUILT_IN:
        return DeclaredTool(kind, None, f"{kind}_call")
    return DeclaredTool(name, namespace, _NAMED_CALL_ITEMS[kind])


def hosted_types(wire: list[ResponsesTool]) -> list[str]:
    return [tool.type for _, tool in _with_namespaces(wire) if tool.is_hosted]


def _with_namespaces(wire: list[ResponsesTool]) -> list[tuple[str | None, ResponsesTool]]:
    """Pair each tool with the name of its namespace. Those that have one come last."""
    placed: list[tuple[str | None, ResponsesTool]] = [(None, tool) for tool in wire]
    placed += [(group.name, tool) for group in wire if group.type == "namespace" for tool in group.tools]
    if len(placed) > MAX_TOOLS:
        raise too_large(f"holds more than {MAX_TOOLS:,} tools")
    return placed


def _flatten(wire: list[ResponsesTool]) -> list[tuple[DeclaredTool, ResponsesTool]]:
    """List the tools that the client runs."""
    flat = []
    for namespace, tool in _with_namespaces(wire):
        if not tool.is_run_by_the_client:
            continue
        declared = _identify(tool.type, tool.name, namespace)
        if not declared.name:
            raise RequestError("a tool has no `name`; on /v1/responses it stands beside `type`", param="tools")
        flat.append((declared, tool))
    return flat


def _qualified(tool: DeclaredTool) -> str:
    if tool.is_built_in:
        return f"client__{tool.name}"
    return f"{tool.namespace}__{tool.name}" if tool.namespace else tool.name


def _translate(name: str, declared: DeclaredTool, tool: ResponsesTool, deferred: bool) -> Tool:
    if declared == SEARCH:
        return Tool(name, tool.description or _SEARCH_DESCRIPTION, tool.parameters or _SEARCH_PARAMETERS)
    if declared.is_built_in:
        description, schema = vendor_tools.OPENAI[tool.type]
        if isinstance(tool.environment, _Environment) and tool.environment.skills:
            skills = jsontext.dumps(tool.environment.skills)
            description += f"\n\nTo use one of these skills, first read SKILL.md in its path: {skills}"
        return Tool(name, description, schema, deferred)
    description = tool.description or ""
    if declared.namespace:
        description = f"[{declared.namespace}] {description}"
    grammar = (tool.format or {}).get("definition")
    if grammar:
        description += f"\n\nThe input follows this grammar:\n{grammar}"
    if tool.output_schema:
        description += f"\n\nIt returns JSON that fits this schema: {jsontext.dumps(tool.output_schema)}"
    parameters = _RAW_INPUT if tool.type == "custom" else tool.parameters
    return Tool(name, description, parameters or {}, deferred, strict=bool(tool.strict))
