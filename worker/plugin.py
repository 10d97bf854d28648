"""`Plugin`, and the exceptions that a handler raises on purpose."""

from __future__ import annotations

from collections.abc import Callable
from typing import TypeVar, overload

from ..protocol.errors import did_you_mean
from ..protocol.messages import Handler
from ..protocol.outcomes import OWN_HOOKS
from .signatures.wrappers import Function, is_coroutine

F = TypeVar("F", bound=Function)


class Abort(Exception):
    """Raise this to give up an attempt and have the call retried.

    The next attempt starts no sooner than `retry_after` seconds from now.
    """

    retry_after: float | None = None

    def __init__(self, *args: object, retry_after: float | None = None) -> None:
        if retry_after is None and len(args) == 1 and isinstance(args[0], int | float):
            retry_after, args = args[0], ()
        is_seconds = isinstance(retry_after, int | float) and 0 <= retry_after < 1e9
        if retry_after is not None and not is_seconds:
            raise ValueError(f"retry_after must be a number of seconds, not {retry_after!r}")
        super().__init__(*args)
        self.retry_after = retry_after


class Deny(Exception):
    """Raise this in a `before_call` hook to refuse the call. The caller gets the message."""


class Plugin:
    """The tools, hooks, setups and cleanups of one plugin. Assign it to the name `plugin`.

    Each decorator takes a `def` or an `async def`, and returns it unchanged.
    """

    def __init__(self) -> None:
        self._setups: list[Function] = []
        self._cleanups: list[Function] = []
        self._handlers: dict[str, tuple[Handler, Function]] = {}

    def setup(self, function: F) -> F:
        """Run before the first call. Setups run in the order of their definition."""
        self._setups.append(function)
        return function

    def cleanup(self, function: F) -> F:
        """Run when the worker stops, if every setup finished. Cleanups run in reverse order."""
        self._cleanups.append(function)
        return function

    @overload
    def tool(self, function: F, /) -> F: ...

    @overload
    def tool(
        self,
        /,
        *,
        timeout: float | None = 300,
        stall_timeout: float | None = None,
        retries: int = 3,
        retry_on_crash: bool = False,
    ) -> Callable[[F], F]: ...

    def tool(
        self,
        function: F | None = None,
        /,
        *,
        timeout: float | None = 300,
        stall_timeout: float | None = None,
        retries: int = 3,
        retry_on_crash: bool = False,
    ) -> F | Callable[[F], F]:
        """Offer a function as the tool `PLUGIN.FUNCTION`.

        `timeout` bounds each attempt. An attempt that aborts, or reports no progress for
        `stall_timeout`, is tried again up to `retries` times. After a crash a plain call is
        tried again only with `retry_on_crash`, since it may have had its effect.
        """
        if type(retries) is not int or not 0 <= retries < 10**9:
            raise ValueError(f"retries must be a whole number from 0 up, not {retries!r}")

        def register(function: F) -> F:
            name = getattr(function, "__name__", None)
            if name is None:
                raise TypeError(f"@plugin.tool takes a named function, not {function!r}")
            if name in self._handlers:
                raise ValueError(f"two tools are named {name!r}; rename one of them")
            handler = Handler(
                key=name,
                name=name,
                hook=False,
                coroutine=is_coroutine(function),
                timeout=_seconds("timeout", timeout),
                stall_timeout=_seconds("stall_timeout", stall_timeout),
                retries=retries,
                retry_on_crash=bool(retry_on_crash),
            )
            self._handlers[name] = (handler, function)
            return function

        return register if function is None else register(function)

    def hook(
        self, name: str, *, timeout: float | None = 15, tools: str | None = None
    ) -> Callable[[F], F]:
        """Run a function, which takes one value, for `transform(name)` and `emit(name)`.

        `tools` is a pattern such as `"git.*"` that narrows `before_call` and `after_call`.
        """
        if not isinstance(name, str) or not name:
            raise TypeError('a hook needs a name: write @plugin.hook("NAME")')
        if tools is not None and name not in ("before_call", "after_call"):
            hint = did_you_mean(name, OWN_HOOKS)
            raise ValueError(f"tools= narrows before_call and after_call, not {name!r}.{hint}")
        if not isinstance(tools, str | None):
            raise TypeError(f'tools= takes one pattern such as "git.*", not {tools!r}')

        def register(function: F) -> F:
            key = f"{name}#{len(self._handlers)}"
            handler = Handler(
                key=key,
                name=name,
                hook=True,
                coroutine=is_coroutine(function),
                timeout=_seconds("timeout", timeout),
                retries=0 if name == "after_call" else 3,
                tools=tools,
            )
            self._handlers[key] = (handler, function)
            return function

        return register


def _seconds(name: str, value: object) -> float | None:
    if value is None or value == float("inf"):
        return None
    if isinstance(value, bool) or not isinstance(value, int | float) or not value > 0:
        raise ValueError(f"{name} must be a number of seconds above 0, or None, not {value!r}")
    return float(value)
