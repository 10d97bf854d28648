"""A held turn: calls that stay in one generation, whatever is deployed meanwhile."""

from __future__ import annotations

from collections.abc import Mapping
from functools import partial
from typing import Self

from msgspec.msgpack import decode

from ..protocol import errors, wire
from .calling import Calling, CallT, Listing, StreamT
from .connection import Exchange
from .steps import Driver, Limit, Steps, follow_up, send, wait


class BaseTurn(Listing[CallT, StreamT]):
    generation: str
    """The ID of the generation in which its calls run."""

    def __init__(self, owner: Calling[CallT, StreamT]) -> None:
        self._driver, self._generation = owner._driver, owner._generation
        self._session = owner._session
        self._asking = owner._header("hold")
        self._holding: Exchange | None = None  # The request that took the hold, while we have it.

    def __repr__(self) -> str:
        return f"<{type(self).__name__} {self._hold}>"

    def __del__(self) -> None:
        if self._holding is not None:
            self._driver.when_safe(partial(_release, self._driver, self._holding))

    def release(self) -> None:
        """End the turn, as leaving its `with` block does. Calls that have begun go on."""
        holding, self._holding = self._holding, None
        if holding is not None:
            _release(self._driver, holding)

    def _request(
        self, op: str, name: str, timeout: float | None, meta: Mapping[str, str] | None
    ) -> wire.Request:
        if self._hold is None:
            raise errors.BadRequestError(
                "This turn has not taken its hold yet.", "Write `async with client.hold() as turn`."
            )
        return super()._request(op, name, timeout, meta)

    def _take(self, limit: Limit | None = None) -> Steps[Self]:
        if self._hold is not None:
            return self
        driver = self._driver
        exchange = send(driver, self._asking)
        try:
            yield from wait(exchange, limit)
        except BaseException:
            driver.when_safe(partial(_release, driver, exchange))
            raise
        taken = decode(exchange.result())
        self._holding, self._hold, self.generation = exchange, taken["id"], taken["generation"]
        return self


def _release(driver: Driver, taking: Exchange) -> None:
    """If the hold has been asked for but not yet given, it is released when it comes."""
    if not taking.done:
        taking.wakers.append(partial(driver.when_safe, partial(_release, driver, taking)))
    elif taking.header is not None and taking.header.ok:
        follow_up(driver, taking, "release", {"id": decode(taking.payload)["id"]})
