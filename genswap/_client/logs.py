"""The log so far, from the supervisor or from the state folder that it left."""

from __future__ import annotations

from typing import Any

import msgspec

from ..protocol import places
from ..protocol.errors import SupervisorUnavailableError
from .blocking import Client
from .steps import control


def recent(client: Client, count: int) -> list[dict[str, Any]]:
    try:
        reply = client._driver.run(control(client._driver, "logs", {"limit": count}))
    except SupervisorUnavailableError:
        # The log is needed most when the supervisor is gone.
        state = client._address.state
        if state is None or not (records := places.read_log(state, count)):
            raise
        return records
    return msgspec.msgpack.decode(reply, type=list[dict[str, Any]])
