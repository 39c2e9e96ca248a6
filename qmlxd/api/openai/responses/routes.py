"""Serves GET and DELETE /v1/responses/ID, and its input items. Each runs on a thread, since it may read the disk."""

from typing import Any

from msgspec import Struct
from starlette.requests import Request as HttpRequest
from starlette.responses import Response
from starlette.routing import Route

from qmlxd.api.fields import convert
from qmlxd.api.handler import json_response
from qmlxd.api.openai.responses import item_list
from qmlxd.api.openai.responses.store import ResponseStore
from qmlxd.core.errors import refuse


class _RetrieveQuery(Struct):
    stream: bool = False
    starting_after: Any = None


class StoredResponseRoutes:
    """The endpoints that take a stored response's whole id. `include` has nothing to add, as nothing is held back."""

    def __init__(self, response_store: ResponseStore) -> None:
        self._store = response_store

    def routes(self) -> list[Route]:
        return [
            Route("/v1/responses/{id}", self._retrieve),
            Route("/v1/responses/{id}", self._delete, methods=["DELETE"]),
            Route("/v1/responses/{id}/input_items", self._input_items),
        ]

    def _retrieve(self, http: HttpRequest) -> Response:
        query = convert(dict(http.query_params), _RetrieveQuery)
        if query.stream or query.starting_after is not None:
            raise refuse("stream" if query.stream else "starting_after", "a response's events are not stored")
        return json_response(self._store.response(http.path_params["id"]))

    def _delete(self, http: HttpRequest) -> Response:
        id = http.path_params["id"]
        self._store.delete(id)
        return json_response({"id": id, "object": "response", "deleted": True})

    def _input_items(self, http: HttpRequest) -> Response:
        query = convert(dict(http.query_params), item_list.PageQuery)
        items = item_list.complete_items(self._store.inputs(http.path_params["id"]))
        return json_response(item_list.page(items, query))
