"""`subscriptions/listen`. It stays open in the front, and so holds no generation."""

from __future__ import annotations

import asyncio
import contextlib

from ...worker.mcp import jsonrpc
from ...worker.mcp.jsonrpc import META, Json, RpcError
from .audience import MOST_SUBSCRIPTIONS, Audience
from .conversation import Request

_URIS = "resourceSubscriptions"


async def listen(
    request: Request, audience: Audience, offered: Json, closing: asyncio.Event
) -> Json:
    """`offered` is the server's capabilities. The result tells the client that the front stops."""
    caller, id = request.caller, request.id
    wanted = _checked(request.params.get("notifications") or {})
    meta = {"_meta": {META + "subscriptionId": id}}
    subscribed: list[str] = []
    try:
        for uri in wanted.get(_URIS) or ():
            with contextlib.suppress(RpcError):  # A listen is for more than this one.
                await audience.subscribe(caller, uri)
                subscribed.append(uri)
        agreed: Json = {key: True for kind in offered if wanted.get(key := f"{kind}ListChanged")}
        if subscribed and "resources" in offered:
            agreed[_URIS] = subscribed
        acknowledged = {"notifications": agreed, **meta}
        caller.peer.notify("notifications/subscriptions/acknowledged", acknowledged, id)
        caller.listens[id] = wanted  # Only now, since nothing may come before that.
        await closing.wait()
        return meta
    finally:
        caller.listens.pop(id, None)
        if subscribed:
            _ = audience.unsubscribe(caller, subscribed)


def _checked(wanted: object) -> Json:
    if isinstance(wanted, dict):
        uris = wanted.get(_URIS) or []
        is_short = isinstance(uris, list) and len(uris) <= MOST_SUBSCRIPTIONS
        if is_short and all(isinstance(each, str) for each in uris):
            return wanted
    problem = f"`notifications` is a map, whose `{_URIS}` lists at most {MOST_SUBSCRIPTIONS} URIs."
    raise RpcError(jsonrpc.INVALID_PARAMS, problem)
