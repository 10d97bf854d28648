"""What the two eras of the protocol want of a request, and how each words an answer."""

from __future__ import annotations

import functools

from ...worker.mcp import jsonrpc
from ...worker.mcp.child import LISTS
from ...worker.mcp.jsonrpc import HANDSHAKE_VERSIONS, META, Json, RpcError, meta_of
from ...worker.mcp.running import LEVELS

_CACHEABLE = (*LISTS, "resources/read", "server/discover")
_RETIRED_METHODS = (
    "initialize",
    "ping",
    "logging/setLevel",
    "resources/subscribe",
    "resources/unsubscribe",
)
# A missing resource, and a URL that must be visited first.
_RETIRED_CODES = {-32002: jsonrpc.INVALID_PARAMS, -32042: jsonrpc.INTERNAL_ERROR}


def unsupported(version: object, *supported: str) -> RpcError:
    data = {"supported": list(supported), "requested": version}
    return RpcError(jsonrpc.UNSUPPORTED_VERSION, "Unsupported protocol version.", data=data)


def check_version(params: Json, *also_served: str) -> None:
    """`also_served` are the versions that the client could fall back on with `initialize`."""
    if (version := meta_of(params).get(META + "protocolVersion")) is None:
        raise RpcError(jsonrpc.INVALID_PARAMS, f"The request lacks `{META}protocolVersion`.")
    if version != jsonrpc.STATELESS_VERSION:
        raise unsupported(version, *also_served, jsonrpc.STATELESS_VERSION)


def check_strictly(method: str, params: Json) -> None:
    """This is for HTTP alone, since clients on stdio have always been served without it."""
    check_version(params)
    if (level := meta_of(params).get(META + "logLevel")) is not None:
        checked_level(level)
    if not isinstance(meta_of(params).get(META + "clientCapabilities"), dict):
        raise RpcError(jsonrpc.INVALID_PARAMS, f"The request lacks `{META}clientCapabilities`.")
    if method in _RETIRED_METHODS:
        problem = f"Version {jsonrpc.STATELESS_VERSION} has no method {method}."
        raise RpcError(jsonrpc.METHOD_NOT_FOUND, problem)


def capabilities_in(params: Json) -> Json:
    """Those of the client that sent this stateless request."""
    given = meta_of(params).get(META + "clientCapabilities")
    return given if isinstance(given, dict) else {}


def checked_level(level: object) -> str:
    if level not in LEVELS:
        raise RpcError(jsonrpc.INVALID_PARAMS, f"A log level is one of {', '.join(LEVELS)}.")
    return str(level)


def stateless_result(method: str, result: Json, hello: Json) -> Json:
    meta = {META + "serverInfo": _server_info(hello), **meta_of(result)}
    result = {"resultType": "complete", **result, "_meta": meta}
    if method in _CACHEABLE and result["resultType"] == "complete":
        return {"cacheScope": "private", **result, "ttlMs": 0}  # A swap may come at any time.
    return result


def stateless_error(error: RpcError) -> RpcError:
    code = error.body["code"]
    return RpcError.of(error.body | {"code": _RETIRED_CODES.get(code, code)})


def greeting(hello: Json, capabilities: Json, version: str) -> Json:
    """The server's `hello`, of either era, for a client that opened with `version`."""
    ours = {**hello, "capabilities": capabilities}
    if version == jsonrpc.STATELESS_VERSION:
        return _without(ours, "protocolVersion", "serverInfo") | {"supportedVersions": [version]}
    if hello.get("protocolVersion") in HANDSHAKE_VERSIONS:
        version = min(version, hello["protocolVersion"])  # The newest that both of them know.
    ours = _without(ours, "supportedVersions", "resultType", "ttlMs", "cacheScope")
    return ours | {"protocolVersion": version, "serverInfo": _server_info(hello)}


def _without(fields: Json, *keys: str) -> Json:
    return {key: value for key, value in fields.items() if key not in keys}


def _server_info(hello: Json) -> object:
    return hello.get("serverInfo") or meta_of(hello).get(META + "serverInfo") or _our_info()


@functools.cache
def _our_info() -> Json:
    import importlib.metadata  # This is slow, and a wrapped server has a name of its own.

    return {"name": "genswap", "version": importlib.metadata.version("genswap")}
