"""What belongs to one client, and which of the server's news it gets."""

from __future__ import annotations

import os

from ...worker.mcp import jsonrpc
from ...worker.mcp.child import ClientState
from ...worker.mcp.jsonrpc import META, Endpoint, Id, Json, meta_of
from ...worker.mcp.running import LEVELS, LOG, is_loud_enough
from .tool_list import ToolList

UPDATED = "notifications/resources/updated"


class Caller:
    """The client on stdio, an HTTP session, or one stateless request over HTTP.

    Nothing in a stateless request proves who sent it: two agents may well give the same name from
    the same address. So each counts as a client of its own, which errs on the safe side. A server's
    question can then never be put to a stranger because two requests looked alike.
    """

    def __init__(self, peer: Endpoint) -> None:
        self.id = os.urandom(8).hex()  # Not the session's ID, which is a secret.
        self.peer = peer
        self.said = ClientState()
        self.listens: dict[Id, Json] = {}  # What each open `subscriptions/listen` wants.
        self.is_initialized = False
        self.tools = ToolList()

    @property
    def is_stateless(self) -> bool:
        return self.said.version == jsonrpc.STATELESS_VERSION

    def tell(self, method: str, params: Json, is_alone: bool) -> None:
        """Pass on a notification that belongs to no call, if it is for this client."""
        copies: dict[Id | None, Json] = {
            id: {**params, "_meta": {**meta_of(params), META + "subscriptionId": id}}
            for id, wanted in self.listens.items()
            if _is_wanted(method, params, wanted)
        }
        if self.is_initialized and not self.is_stateless and self._is_for(method, params, is_alone):
            copies[None] = params
        for about, copy in copies.items():
            self.peer.notify(method, copy, about)
        if copies and method == "notifications/tools/list_changed":
            self.tools.changed()

    def _is_for(self, method: str, params: Json, is_alone: bool) -> bool:
        if method == LOG:
            return is_loud_enough(params, self.said.log_level or LEVELS[0])
        if is_alone or method.endswith("/list_changed"):
            return True
        # Any other kind may be about another client's work, such as the status of its task.
        return method == UPDATED and _is_within(params.get("uri"), self.said.subscriptions)


def _is_wanted(method: str, params: Json, wanted: Json) -> bool:
    if method.endswith("/list_changed"):
        return bool(wanted.get(f"{method.split('/')[-2]}ListChanged"))
    uris = wanted.get("resourceSubscriptions") or []
    return method == UPDATED and _is_within(params.get("uri"), uris)


def _is_within(uri: object, subscribed: list[str]) -> bool:
    """A server may report a part of the resource that was subscribed to."""
    return isinstance(uri, str) and any(
        uri == each or uri.startswith((f"{each.removesuffix('/')}/", f"{each}#", f"{each}?"))
        for each in subscribed
    )
