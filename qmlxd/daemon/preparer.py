"""Takes a request through its slow steps before the queue: documents, images, rendering and tokenising."""

from collections.abc import Callable
from functools import partial
from typing import TypeVar

import anyio

from qmlxd.core.documents import DocumentPart
from qmlxd.core.errors import RequestError
from qmlxd.core.request import Request
from qmlxd.daemon.models.served_model import ServedModel
from qmlxd.prompt.files.processor import DocumentProcessor
from qmlxd.scheduler.job import Emit, Job

T = TypeVar("T")
_LARGE_PIXELS = 2**24


class RequestPreparer:
    """Prepares requests on bounded pools of threads. Its own methods run on the event loop."""

    def __init__(self, documents: DocumentProcessor) -> None:
        self._documents = documents
        self._refusal: RequestError | None = None
        # Requests that may take seconds to prepare have threads of their own, so that they hold up no other.
        self._for_large = anyio.CapacityLimiter(2)
        self._for_constrained = anyio.CapacityLimiter(16)  # these mostly wait for a child process
        self._for_others = anyio.CapacityLimiter(8)
        # A small file may hold many pixels. Requests take turns on these threads, one image at a time.
        self._for_images = anyio.CapacityLimiter(4)
        self._for_large_images = anyio.CapacityLimiter(1)  # each takes hundreds of megabytes
        self._scopes: set[anyio.CancelScope] = set()

    async def submit(self, served_model: ServedModel, request: Request, id: str, arrived: float, emit: Emit) -> Job:
        """Prepare a request and queue it. If this is cancelled, it may have been queued all the same."""
        submit = partial(served_model.submit, request, id, arrived, emit)
        return await self._prepare(served_model, request, served_model.context, submit)

    async def count_tokens(self, served_model: ServedModel, request: Request) -> int:
        count = partial(served_model.count_tokens, request)
        return await self._prepare(served_model, request, served_model.max_counted_tokens, count)

    def close(self, refusal: RequestError) -> None:
        """Answer every request that is being prepared, and every later one, with `refusal`."""
        self._refusal = refusal
        for scope in self._scopes:
            scope.cancel()

    def raise_if_closed(self) -> None:
        if self._refusal:
            raise self._refusal

    async def _prepare(self, served_model: ServedModel, request: Request, max_tokens: int, work: Callable[[], T]) -> T:
        """Read the request's documents, decode its images, and then run `work`. Cancelling stops it between two."""
        with served_model.preparing(request):
            if any(isinstance(part, DocumentPart) for part in request.images):
                await self._read_documents(served_model, request, max_tokens)
            if request.images:
                await self._decode_images(served_model, request, max_tokens)
            return await self._run_in_thread(work, self._threads_for(request))

    async def _read_documents(self, served_model: ServedModel, request: Request, max_tokens: int) -> None:
        """Put the documents' text into the request's messages. A hang-up or `close` ends a PDF's reader."""
        model = served_model.document_model()
        with anyio.CancelScope() as scope:
            self._scopes.add(scope)
            try:
                self.raise_if_closed()
                request.messages = await self._documents.process(request, model, max_tokens)
            finally:
                self._scopes.remove(scope)
        self.raise_if_closed()

    async def _decode_images(self, served_model: ServedModel, request: Request, max_tokens: int) -> None:
        """Decode one image at a time, each on a thread from the pool for its size."""
        steps = served_model.decode_images(request, max_tokens)
        threads = self._threads_for(request)  # the first step reads only headers
        while (num_pixels := await self._run_in_thread(lambda: next(steps, None), threads)) is not None:
            threads = self._for_large_images if num_pixels > _LARGE_PIXELS else self._for_images

    async def _run_in_thread(self, work: Callable[[], T], threads: anyio.CapacityLimiter) -> T:
        """Run `work` within a pool's limit. A hang-up waits for work that has begun; `close` abandons it."""
        async with threads:
            with anyio.CancelScope(shield=True) as scope:
                self._scopes.add(scope)
                try:
                    self.raise_if_closed()
                    own_thread = anyio.CapacityLimiter(1)
                    return await anyio.to_thread.run_sync(work, abandon_on_cancel=True, limiter=own_thread)
                finally:
                    self._scopes.remove(scope)
        assert self._refusal
        raise self._refusal

    def _threads_for(self, request: Request) -> anyio.CapacityLimiter:
        if request.large:
            return self._for_large
        return self._for_constrained if request.needs_grammar else self._for_others
