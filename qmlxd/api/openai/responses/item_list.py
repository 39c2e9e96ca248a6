"""Lists a stored response's input items, a page at a time, in the full form that OpenAI's schema demands. Pure."""

import hashlib
from typing import Annotated, Any, Literal

from msgspec import Meta, Struct

from qmlxd.core.errors import RequestError
from qmlxd.core.request import Json


class PageQuery(Struct):
    limit: Annotated[int, Meta(ge=1, le=100)] = 20
    order: Literal["asc", "desc"] = "desc"
    after: str | None = None
    before: str | None = None


def complete_items(groups: list[tuple[str, list[Json]]]) -> list[Json]:
    """Complete the items that `ResponseStore.inputs` gives. Each gets an id that is unique, and the same every time."""
    by_id: dict[str, Json] = {}
    for response_id, items in groups:
        for index, item in enumerate(items):
            completed = _completed(item)
            id = item.get("id")
            if not (id and isinstance(id, str)) or id in by_id:  # a repeated id would make a client page for ever
                prefix = "msg_" if completed["type"] == "message" else "item_"
                id = prefix + hashlib.sha256(f"{response_id} {index}".encode()).hexdigest()[:24]
            by_id[id] = completed | {"id": id}
    return list(by_id.values())


def page(items: list[Json], query: PageQuery) -> Json:
    """Cut one page out of the items, which come oldest first."""
    ordered = items if query.order == "asc" else items[::-1]
    start = _position(ordered, query.after, "after") + 1 if query.after else 0
    end = _position(ordered, query.before, "before") if query.before else len(ordered)
    between = ordered[start:end]
    is_paging_back = query.before and not query.after
    data = between[-query.limit :] if is_paging_back else between[: query.limit]
    return {
        "object": "list",
        "data": data,
        "first_id": data[0]["id"] if data else None,
        "last_id": data[-1]["id"] if data else None,
        "has_more": len(between) > len(data),
    }


def _position(items: list[Json], id: str, field: str) -> int:
    for position, item in enumerate(items):
        if item["id"] == id:
            return position
    raise RequestError(f"`{field}` names no input item of this response", code="item_not_found", param=field)


def _completed(item: Json) -> Json:
    """Spell out what a client may leave out of an item."""
    kind = item.get("type") or "message"
    completed = item | {"type": kind, "status": item.get("status") or "completed"}
    if kind == "message":
        content = item.get("content") or item.get("text") or []
        parts = content if isinstance(content, list) else [content]
        completed["content"] = [_part(part, item.get("role")) for part in parts]
    elif kind == "reasoning":
        completed["summary"] = item.get("summary") or []
    elif kind in ("function_call_output", "custom_tool_call_output") and isinstance(item.get("output"), list):
        completed["output"] = [_part(part, "tool") for part in item["output"]]
    return completed


def _part(part: Any, role: Any) -> Any:
    if isinstance(part, str):
        part = {"text": part}
    if not isinstance(part, dict):
        return part
    kind = part.get("type", "text")
    if kind == "input_image":
        return part | {"detail": part.get("detail") or "auto"}
    if kind not in ("text", "input_text", "output_text"):
        return part
    if role == "assistant":
        return part | {"type": "output_text", "annotations": part.get("annotations") or []}
    return part | {"type": "input_text"}
