"""Describes the tools that a vendor defines and the client runs, such as `bash_20250124` and `apply_patch`.

A request names only their type, since the vendor's own models were trained on them. The parameters are those that the
vendors' clients read.
"""

from typing import Any, NamedTuple

from qmlxd.core.request import Json
from qmlxd.util import jsontext

_TOOL_FIELDS = ("type", "name", "function", "custom", "description", "parameters", "input_schema")


class VendorTool(NamedTuple):
    description: str
    parameters: Json


def _object(required: list[str], **properties: Json) -> Json:
    return {"type": "object", "properties": properties, "required": required}


def _value(kind: str, description: str) -> Json:
    return {"type": kind, "description": description}


def _list(kind: str, description: str) -> Json:
    return {"type": "array", "items": {"type": kind}, "description": description}


def _one_of(*values: str) -> Json:
    return {"type": "string", "enum": list(values)}


_BASH = VendorTool(
    "Run a command in a bash session, which keeps its directory and variables between calls. It cannot be interactive.",
    _object(
        [],
        command=_value("string", "The command to run."),
        restart=_value("boolean", "Set this, with no command, to start a new session."),
    ),
)
_EDIT_COMMANDS = ("view", "create", "str_replace", "insert")
_EDIT_PARAMETERS = {
    "path": _value("string", "The path of the file, or of a directory to view."),
    "view_range": _list("integer", "For view: the first and the last line, counted from 1. A last of -1 is the end."),
    "file_text": _value("string", "For create: the whole text of the file."),
    "old_str": _value(
        "string", "For str_replace: the text to replace. It must occur exactly once, white space and all."
    ),
    "new_str": _value("string", "For str_replace: the text to put in its place."),
    "insert_line": _value("integer", "For insert: the line after which the text goes. 0 is the top of the file."),
}
_INSERT_TEXT = {"insert_text": _value("string", "For insert: the text to add.")}
_INSERT_AS_NEW_STR = {"new_str": _value("string", "For str_replace: the new text. For insert: the text to add.")}


def _editor(insertion: Json, *more_commands: str) -> VendorTool:
    command = _one_of(*_EDIT_COMMANDS, *more_commands)
    parameters = _object(["command", "path"], command=command, **_EDIT_PARAMETERS | insertion)
    return VendorTool("View, create and edit text files, or list a directory.", parameters)


_MEMORY = VendorTool(
    "Keep notes in files under /memories, which outlast this conversation. View that directory before a task.",
    _object(
        ["command"],
        command=_one_of(*_EDIT_COMMANDS, "delete", "rename"),
        **_EDIT_PARAMETERS | _INSERT_TEXT,
        old_path=_value("string", "For rename: the present path."),
        new_path=_value("string", "For rename: the new path."),
    ),
)
# By type, or by a type without its date, which then stands for the versions that are not listed.
_ANTHROPIC = {
    "bash": _BASH,
    "memory": _MEMORY,
    "text_editor": _editor(_INSERT_TEXT),
    "text_editor_20250429": _editor(_INSERT_AS_NEW_STR),
    "text_editor_20250124": _editor(_INSERT_AS_NEW_STR, "undo_edit"),
    "text_editor_20241022": _editor(_INSERT_AS_NEW_STR, "undo_edit"),
}
_TIMEOUT = _value("integer", "How long it may run, in milliseconds.")
_DIFF = (
    "For create_file: every line of the file, each after a +. For update_file: hunks with no file header or line "
    "numbers. A hunk starts with a line @@, and each of its lines starts with a space (unchanged), - (removed) "
    "or + (added). Give about three unchanged lines around each change."
)
OPENAI = {
    "shell": VendorTool(
        "Run shell commands on the user's machine, and get the output and exit code of each. None can be interactive.",
        _object(
            ["commands"],
            commands=_list("string", "The command lines to run."),
            timeout_ms=_TIMEOUT,
            max_output_length=_value("integer", "The most characters of output to return."),
        ),
    ),
    "local_shell": VendorTool(
        "Run one program on the user's machine, and get its output. It cannot be interactive.",
        _object(
            ["command"],
            command=_list("string", 'The program and its arguments, such as ["bash", "-c", "ls"].'),
            working_directory=_value("string", "The directory to run it in."),
            timeout_ms=_TIMEOUT,
        ),
    ),
    "apply_patch": VendorTool(
        "Create, change or delete one file.",
        _object(
            ["type", "path"],
            type=_one_of("create_file", "update_file", "delete_file"),
            path=_value("string", "The path of the file, from the root of the workspace."),
            diff=_value("string", _DIFF),
        ),
    ),
}


def is_called_directly(allowed_callers: Any) -> bool:
    """Whether the model may call a tool itself, and not only from code that a hosted tool would run."""
    return not (isinstance(allowed_callers, list) and allowed_callers) or "direct" in allowed_callers


def expand(tool: Any) -> Any:
    """Complete a tool in Anthropic's shape: with its schema if the vendor defines that, and its examples as text."""
    if not isinstance(tool, dict):
        return tool
    if tool and all(tool.get(field) is None for field in _TOOL_FIELDS):
        return {"type": next((key for key in tool if key not in _TOOL_FIELDS), None)}  # Gemini's {"googleSearch": {}}
    if not is_called_directly(tool.get("allowed_callers")):
        return {"type": "programmatic_tool_calling", "name": tool.get("name", "")}
    kind = str(tool.get("type"))
    undated, _, date = kind.rpartition("_")
    known = _ANTHROPIC.get(kind) or _ANTHROPIC.get(undated)
    if known and date.isdigit() and tool.get("input_schema") is None:
        name = tool.get("name") or undated
        tool = tool | {"name": name, "description": known.description, "input_schema": known.parameters}
    paragraphs = []
    if tool.get("max_characters"):
        paragraphs.append(f"A view is cut off after {tool['max_characters']} characters.")
    if tool.get("input_examples"):
        paragraphs.append(f"Examples of its input: {jsontext.dumps(tool['input_examples'])}")
    if not paragraphs:
        return tool
    return tool | {"description": "\n\n".join([str(tool.get("description") or ""), *paragraphs]).strip()}
