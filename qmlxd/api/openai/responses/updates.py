"""Reads `configuration_update` items, each of which changes a setting from its place in the conversation on."""

from typing import Annotated, Any

from msgspec import Struct

from qmlxd.api.fields import IfValid, LenientStruct, ReasoningField
from qmlxd.api.openai.responses.tools import ResponsesTool, ToolReference, ToolRegistry
from qmlxd.api.structured_output import ResponseFormat

ITEM_TYPE = "configuration_update"


class TextField(LenientStruct):
    format: ResponseFormat | None = None
    verbosity: Annotated[Any, IfValid(str)] = None


class _ToolEntry(Struct):
    definition: ResponsesTool | None = None
    reference: ToolReference | None = None


class ToolUpdate(Struct):
    replace: list[_ToolEntry] | None = None
    add: list[_ToolEntry] | None = None
    remove: list[ToolReference] | None = None

    def apply(self, registry: ToolRegistry) -> str:
        """Change which tools can be called, and return the text that tells the model. The preamble stays as it is."""
        before = registry.callable_names()
        if self.replace is not None:
            registry.withdrawn |= before
        for reference in self.remove or []:
            registry.withdrawn.update(registry.selected_by(reference))
        entries = [*(self.replace or []), *(self.add or [])]
        definitions = [entry.definition for entry in entries if entry.definition]
        shown = registry.add_from_history(definitions, redefine=True)
        restored = {name for entry in entries if entry.reference for name in registry.selected_by(entry.reference)}
        registry.withdrawn -= restored
        lines = [f"[tool {name} is no longer available]" for name in sorted(before & registry.withdrawn)]
        lines += [f"[tool {name} is available again]" for name in sorted(restored - before)]
        return "\n".join([*lines, shown]).strip()


class ConfigurationUpdate(Struct):
    reasoning: ReasoningField | None = None
    text: TextField | None = None
    tools: ToolUpdate | None = None
