"""The bridge from start to exit. It polls while both sides answer, and otherwise keeps trying."""

from __future__ import annotations

import asyncio
import contextlib
import signal
import time
from collections.abc import Sequence
from datetime import timedelta

import msgspec
from temporalio import activity
from temporalio.api.workflowservice.v1 import DescribeNamespaceRequest
from temporalio.client import Client
from temporalio.common import RawValue
from temporalio.envconfig import ClientConfig, ClientConnectConfig
from temporalio.service import RPCError, RPCStatusCode

from ..._client.asynchronous import AsyncClient, AsyncEvents
from ..._client.steps import Limit, control
from ...protocol import errors
from ...protocol.errors import GenswapError
from .. import contract, server_errors
from . import stamps
from .attempts import Attempt
from .log import BridgeLog
from .pollers import Pollers
from .slots import Slots

_RETRY = 0.5
_PROBE_EVERY = 2.0
_PROBE_TIMEOUT = timedelta(seconds=10)
# With the pause between two pings this makes 10 s, after which a silent bridge counts as lost too.
_SUPERVISORS_SILENCE = 8.0
# Starting a worker takes the CPU for some milliseconds, which the first calls after a swap need.
# So the pollers follow a swap this much later, and follow a burst of swaps only once.
_SETTLE = 0.1
# As the host of `genswap run`, we are killed after a drain budget, which is 2 s by default.
_GRACE = 0.5
_LAST_WORDS = 5.0  # The calls that were then cut short have this long to tell Temporal so.
_CHANGES = ["generation_live", "candidate_ready", "candidate_discarded", "stopping"]


def settings(address: str | None) -> ClientConnectConfig:
    try:
        found = ClientConfig.load_client_connect_config()
    except (RuntimeError, OSError, ValueError) as error:
        raise errors.BadRequestError(
            f"Temporal's settings cannot be read: {str(error).rstrip('.')}.",
            "Check the variables that begin with TEMPORAL_, and the profile that they name.",
        ) from None
    found["target_host"] = address or found.get("target_host") or "localhost:7233"
    return found


class Bridge:
    def __init__(
        self, supervisor: AsyncClient, settings: ClientConnectConfig, queue: str, slots: int
    ) -> None:
        self._supervisor = supervisor
        self._settings = settings
        self._queue = queue
        self._slots = Slots(slots)
        self._changed = asyncio.Event()
        self._leaving = asyncio.Event()
        self._pollers = Pollers(queue, self._slots, self._activity)

    async def run(self) -> None:
        """Until SIGTERM or SIGINT. The calls that then do not end at once go on elsewhere."""
        self._log = BridgeLog()
        serving = asyncio.create_task(self._keep_serving())
        for number in (signal.SIGTERM, signal.SIGINT):
            asyncio.get_running_loop().add_signal_handler(number, serving.cancel)
        with contextlib.suppress(asyncio.CancelledError):
            await serving
        self._log.note("info", "bridge_stopping")
        await self._pollers.finish(_GRACE)
        self._leaving.set()
        await self._supervisor.close()
        await self._pollers.finish(_LAST_WORDS)
        self._log.close()

    async def _keep_serving(self) -> None:
        temporal = await self._connect()
        while True:
            try:
                await _probe(temporal)
                async with asyncio.TaskGroup() as tasks:
                    _ = tasks.create_task(_keep_probing(temporal))
                    _ = tasks.create_task(self._keep_pinging())
                    _ = tasks.create_task(self._follow_supervisor())
                    _ = tasks.create_task(self._poll_what_is_served(temporal))
                    _ = tasks.create_task(self._pollers.watch())
            except* GenswapError as group:
                error = group.exceptions[0]
                assert isinstance(error, GenswapError)
                self._log.waiting(error)
            finally:
                self._pollers.stop()
            await asyncio.sleep(_RETRY)

    async def _connect(self) -> Client:
        """The client that this gives reconnects by itself."""
        address = self._settings["target_host"]
        while True:
            try:
                return await Client.connect(**self._settings, runtime=self._log.runtime)
            except ValueError as error:  # No waiting would mend this.
                raise errors.BadRequestError(
                    f"Temporal at {address} cannot be connected to: {error}.",
                    "Give the address as HOST:PORT, and check the settings for TLS.",
                ) from None
            except RuntimeError as error:
                self._log.waiting(server_errors.unreachable(address, str(error)))
            await asyncio.sleep(_RETRY)

    async def _keep_pinging(self) -> None:
        """Our heartbeats would keep the calls of a frozen supervisor from going elsewhere."""
        driver, address = self._supervisor._driver, self._supervisor._address
        while True:
            await asyncio.sleep(_PROBE_EVERY)
            limit = Limit(time.monotonic() + _SUPERVISORS_SILENCE, address.unanswering)
            try:
                await driver.run(control(driver, "ping", limit=limit))
            except GenswapError:
                driver.close()
                raise

    async def _follow_supervisor(self) -> None:
        with contextlib.closing(AsyncEvents(self._supervisor._driver, _CHANGES)) as events:
            async for event in events:
                if event.event == "stopping":
                    break
                self._changed.set()
        raise errors.SupervisorUnavailableError("The supervisor has stopped.")

    async def _poll_what_is_served(self, temporal: Client) -> None:
        while True:
            self._changed.clear()
            # Unlike `status`, a hold is refused unless the supervisor takes calls.
            (await self._supervisor.hold()).release()
            generations = stamps.served(await self._supervisor.status())
            self._pollers.poll(temporal, generations)
            self._log.polling(self._queue, generations)
            await self._changed.wait()
            await asyncio.sleep(_SETTLE)

    # A dynamic activity gets its input undecoded, so bad input is ours to refuse. The SDK would
    # retry it for ever.
    @activity.defn(dynamic=True)
    async def _activity(self, args: Sequence[RawValue]) -> RawValue:
        try:
            if (kind := activity.info().activity_type) == contract.CHECK:
                asked = msgspec.json.decode(args[0].payload.data, type=contract.Check)
                await stamps.check(self._supervisor, self._queue, asked)
                return contract.as_payload(None)
            if kind != contract.CALL:
                raise errors.NotFoundError(
                    f"A bridge polls the queue {self._queue!r}, and has no activity {kind!r}.",
                    "Give your own workers a queue of their own.",
                )
            request = contract.read_request(args[0] if args else None)
        except GenswapError as error:
            raise contract.as_failure(error) from None
        carried = activity.payload_converter().from_payloads([each.payload for each in args[1:]])
        attempt = Attempt(self._supervisor._driver, self._leaving, request, carried)
        return await attempt.run(self._slots)


async def _probe(temporal: Client) -> None:
    """The SDK's workers wait in silence for a server that is away, so we ask it ourselves."""
    request = DescribeNamespaceRequest(namespace=temporal.namespace)
    try:
        await temporal.workflow_service.describe_namespace(request, timeout=_PROBE_TIMEOUT)
    except RPCError as error:
        if error.status != RPCStatusCode.RESOURCE_EXHAUSTED:  # A busy server is still there.
            raise server_errors.explain(error, temporal) from None


async def _keep_probing(temporal: Client) -> None:
    while True:
        await asyncio.sleep(_PROBE_EVERY)
        await _probe(temporal)
