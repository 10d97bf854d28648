"""The bridge's log. It has the form of the supervisor's, with which it may share a terminal."""

from __future__ import annotations

import asyncio
import logging
import time

from temporalio.runtime import LogForwardingConfig, LoggingConfig, Runtime, TelemetryConfig

from ...protocol.errors import GenswapError
from ...supervisor.model.events import Note
from ...supervisor.system.log import Log


class BridgeLog(logging.Handler):
    def __init__(self) -> None:
        """It takes the SDK's errors too, but not its warnings, since every failed call has one."""
        super().__init__(logging.ERROR)
        self._loop = asyncio.get_running_loop()
        self._log = Log(self._loop)
        self._state: object = None
        logger = logging.getLogger("temporalio")
        logger.setLevel(logging.ERROR)
        logger.addHandler(self)
        forwarded = LoggingConfig("error", LogForwardingConfig(logger))
        self.runtime = Runtime(telemetry=TelemetryConfig(logging=forwarded))

    def note(self, level: str, name: str, **fields: object) -> None:
        self._log.write(Note(level, name, fields, at=time.time()))

    def polling(self, queue: str, generations: list[str]) -> None:
        self._enter("info", "bridge_polling", queue=queue, generations=generations)

    def waiting(self, error: GenswapError) -> None:
        self._enter(
            "error", "bridge_waiting", code=error.code, error=error.message, remedy=error.remedy
        )

    def emit(self, record: logging.LogRecord) -> None:
        """The SDK may call this on any thread."""
        error = self.format(record)
        if not self._loop.is_closed():
            self._loop.call_soon_threadsafe(
                lambda: self.note("error", "temporal_error", error=error)
            )

    def close(self) -> None:
        self._log.close()

    def _enter(self, level: str, name: str, **fields: object) -> None:
        """A state is logged once, however often it is found again."""
        if self._state != (name, fields):
            self._state = (name, fields)
            self.note(level, name, **fields)
