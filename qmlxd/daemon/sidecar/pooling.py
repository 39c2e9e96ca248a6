"""Runs a model that embeds or reranks, in the sidecar. Its requests take turns, a step at a time, on its own thread."""

from collections.abc import AsyncIterator, Callable
from functools import partial
from typing import TYPE_CHECKING, Self

import anyio

from qmlxd.core.pooling import PoolingRequest
from qmlxd.core.units import MiB
from qmlxd.daemon import watchdog
from qmlxd.daemon.sidecar.messages import Answer, LoadModel, Serve
from qmlxd.daemon.tasks import Tasks
from qmlxd.util.heartbeat import WorkerHeartbeat
from qmlxd.util.steps import Stepper
from qmlxd.util.threads import SingleThreadExecutor

if TYPE_CHECKING:
    from qmlxd.engine.pooling.model import PoolingModel

POOL_BYTES = 64 * MiB  # MLX's buffer cache
_NUM_FIRST_STEPS = 4  # in which a short request is done


class PoolingRunner:
    """Serves one pooling model's requests.

    Long requests queue for each step, so a short one shares the thread with one of them, however many are open.
    """

    _model: "PoolingModel"

    def __init__(self, tasks: Tasks, stall_seconds: float) -> None:
        self._thread = SingleThreadExecutor("pooling")
        self._long_requests = anyio.Lock()
        self._heartbeat = WorkerHeartbeat()
        self._watchdog = tasks.start("the watchdog", partial(self._watch, stall_seconds))

    @classmethod
    async def load(cls, message: LoadModel, tasks: Tasks) -> Self:
        runner = cls(tasks, message.settings.stall_seconds)
        try:
            await runner._thread.run(runner._load, message)
        except Exception:
            await runner.unload()
            raise
        return runner

    async def serve(self, message: Serve) -> AsyncIterator[Answer]:
        assert isinstance(message.work, PoolingRequest)
        stepper = Stepper(self._model.run(message.work))
        num_steps = 0
        try:
            while not await self._step(stepper.advance, is_long=num_steps >= _NUM_FIRST_STEPS):
                num_steps += 1
        finally:
            self._thread.submit(stepper.cancel)
        yield Answer(message.id, stepper.result)

    async def unload(self) -> None:
        await self._thread.run(self._free)
        await self._watchdog.stop()
        self._thread.close()

    async def _step(self, advance: Callable[[], bool], is_long: bool) -> bool:
        if not is_long:
            return await self._thread.run(self._watched, advance)
        async with self._long_requests:
            return await self._thread.run(self._watched, advance)

    async def _watch(self, stall_seconds: float) -> None:
        await watchdog.wait_for_stall(self._heartbeat, stall_seconds)
        raise TimeoutError(f"a step made no progress for {stall_seconds:g} s")

    # On the model's thread, which imports MLX.

    def _load(self, message: LoadModel) -> None:
        from qmlxd.engine import device
        from qmlxd.engine.pooling.model import PoolingModel

        device.limit_buffer_cache(POOL_BYTES)
        self._model = device.on_device(PoolingModel)(message.folder, message.task)

    def _watched(self, advance: Callable[[], bool]) -> bool:
        from qmlxd.engine import device

        self._heartbeat.beat()
        self._heartbeat.busy = True
        try:
            return device.on_device(advance)()
        finally:
            self._heartbeat.busy = False

    def _free(self) -> None:
        from qmlxd.engine import device

        vars(self).pop("_model", None)
        device.release()
