"""Run each plugin generation in its own process, and swap it with no failed call.

Everything public is named here. The names load on first use, so that a worker loads no client and
a deploy hook no supervisor.
"""

import importlib
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from ._client.asynchronous import AsyncCall, AsyncClient, AsyncSession, AsyncStream, AsyncTurn
    from ._client.blocking import Call, Client, Session, Stream, Turn
    from ._client.child import Supervisor
    from ._client.replies import HookOutcome, LogEvent
    from .protocol.bundle.manifest import read_generation
    from .protocol.errors import (
        AbortedError,
        BadRequestError,
        BundleInvalidError,
        CallCancelledError,
        CallInterruptedError,
        CallTimeoutError,
        DeadlockError,
        DeclinedError,
        DeniedError,
        DeployFailedError,
        GenswapError,
        InvalidArgumentsError,
        NotFoundError,
        OverloadedError,
        PluginBundleStaleError,
        PluginError,
        PluginUnavailableError,
        StorageFailedError,
        SupervisorUnavailableError,
        TooLargeError,
        ToolError,
        UnauthorizedError,
        WorkerCrashedError,
    )
    from .protocol.results import CallEvent, CallInfo, HistoryEntry, Receipt, Status, Tool
    from .protocol.values import Image
    from .worker.context import AsyncContext, Context
    from .worker.plugin import Abort, Deny, Plugin

__all__ = [
    "Abort",
    "AbortedError",
    "AsyncCall",
    "AsyncClient",
    "AsyncContext",
    "AsyncSession",
    "AsyncStream",
    "AsyncTurn",
    "BadRequestError",
    "BundleInvalidError",
    "Call",
    "CallCancelledError",
    "CallEvent",
    "CallInfo",
    "CallInterruptedError",
    "CallTimeoutError",
    "Client",
    "Context",
    "DeadlockError",
    "DeclinedError",
    "DeniedError",
    "Deny",
    "DeployFailedError",
    "GenswapError",
    "HistoryEntry",
    "HookOutcome",
    "Image",
    "InvalidArgumentsError",
    "LogEvent",
    "NotFoundError",
    "OverloadedError",
    "Plugin",
    "PluginBundleStaleError",
    "PluginError",
    "PluginUnavailableError",
    "Receipt",
    "Session",
    "Status",
    "StorageFailedError",
    "Stream",
    "Supervisor",
    "SupervisorUnavailableError",
    "TooLargeError",
    "Tool",
    "ToolError",
    "Turn",
    "UnauthorizedError",
    "WorkerCrashedError",
    "read_generation",
]

_HOMES = {
    "._client.asynchronous": (
        "AsyncCall",
        "AsyncClient",
        "AsyncSession",
        "AsyncStream",
        "AsyncTurn",
    ),
    "._client.blocking": ("Call", "Client", "Session", "Stream", "Turn"),
    "._client.child": ("Supervisor",),
    "._client.replies": ("HookOutcome", "LogEvent"),
    ".protocol.bundle.manifest": ("read_generation",),
    ".protocol.results": ("CallEvent", "CallInfo", "HistoryEntry", "Receipt", "Status", "Tool"),
    ".protocol.values": ("Image",),
    ".worker.context": ("AsyncContext", "Context"),
    ".worker.plugin": ("Abort", "Deny", "Plugin"),
}

if not TYPE_CHECKING:  # Or a type checker would accept any name.

    def __getattr__(name):
        if name not in __all__:
            raise AttributeError(f"module 'genswap' has no attribute {name!r}")
        home = next((key for key, names in _HOMES.items() if name in names), ".protocol.errors")
        value = globals()[name] = getattr(importlib.import_module(home, __name__), name)
        return value

    def __dir__():
        return __all__
