"""Keeps one of Temporal's workers on each queue that the bridge should poll."""

from __future__ import annotations

import asyncio
from collections.abc import Awaitable, Callable, Collection, Coroutine, Sequence
from datetime import timedelta
from typing import Any

from temporalio.client import Client
from temporalio.common import RawValue
from temporalio.worker import Worker

from ...protocol.errors import GenswapError
from .. import contract
from ..workflows import CallWorkflow
from .heartbeats import EVERY
from .slots import Slots

Activity = Callable[[Sequence[RawValue]], Awaitable[RawValue]]


class Pollers:
    def __init__(self, queue: str, slots: Slots, activity: Activity) -> None:
        self._queue = queue
        self._slots = slots
        self._activity = activity
        self._failures: asyncio.Queue[RuntimeError] = asyncio.Queue()
        self._polling: dict[str, Worker] = {}
        self._running: set[asyncio.Task[None]] = set()  # A worker lasts until its calls have ended.

    def poll(self, client: Client, generations: Collection[str]) -> None:
        """Poll for a supervisor that serves these. The calls that are running go on."""
        wanted = [contract.queue_of(self._queue, each) for each in generations]
        wanted += [self._queue, contract.queue_of_checks(self._queue)]
        self.stop(keep=wanted)
        for queue in wanted:
            if queue not in self._polling:
                try:
                    worker = self._polling[queue] = self._worker(client, queue)
                except RuntimeError as error:  # The last one on this queue may be slow to stop.
                    raise _failed(error) from None
                self._start(self._run(queue, worker))

    async def watch(self) -> None:
        """Raises when a worker has stopped by itself."""
        raise _failed(await self._failures.get())

    def stop(self, keep: Collection[str] = ()) -> None:
        for queue in self._polling.keys() - keep:
            self._start(self._polling.pop(queue).shutdown())

    async def finish(self, seconds: float) -> None:
        """Wait for those that were stopped, but no longer than this."""
        if self._running:
            await asyncio.wait(self._running, timeout=seconds)

    def _worker(self, client: Client, queue: str) -> Worker:
        is_main = queue == self._queue
        return Worker(
            client,
            task_queue=queue,
            activities=[self._activity],
            workflows=[CallWorkflow] if is_main else [],
            max_concurrent_activities=self._slots.count if is_main else self._slots.most_tasks,
            max_heartbeat_throttle_interval=timedelta(seconds=EVERY / 2),
            default_heartbeat_throttle_interval=timedelta(seconds=EVERY / 2),
            # A swap stops the worker of the old generation, and must not cut its calls short.
            graceful_shutdown_timeout=contract.FOR_EVER,
            # A lost bridge would keep its workflows from the others for 10 s.
            sticky_queue_schedule_to_start_timeout=timedelta(seconds=1),
            # An eager activity would stay on the machine that runs the workflow, busy or not.
            disable_eager_activity_execution=True,
        )

    async def _run(self, queue: str, worker: Worker) -> None:
        try:
            await worker.run()
        except RuntimeError as error:
            if self._polling.get(queue) is worker:
                self._failures.put_nowait(error)

    def _start(self, work: Coroutine[Any, Any, None]) -> None:
        task = asyncio.create_task(work)
        self._running.add(task)
        task.add_done_callback(self._running.discard)


def _failed(error: RuntimeError) -> GenswapError:
    return GenswapError(
        f"Temporal's worker has failed: {error.__cause__ or error}",
        "The bridge starts another. If this lasts, see that its credentials may poll the queue.",
    )
