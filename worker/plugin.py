"""`Plugin`, and the exceptions that a handler raises on purpose."""

from __future__ import annotations

import re
from collections.abc import Callable, Mapping
from typing import TypeVar, overload

from ..protocol.errors import did_you_mean
from ..protocol.messages import Handler
from ..protocol.outcomes import OWN_HOOKS
from ..protocol.text import printable
from .signatures.wrappers import Function, is_coroutine

F = TypeVar("F", bound=Function)
_HINTS = ("readOnlyHint", "destructiveHint", "idempotentHint", "openWorldHint")
_LONGEST_NAME, _LONGEST_TITLE = 64, 200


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
        self._lifetime: list[tuple[Function, bool]] = []  # True marks a setup, False a cleanup.
        self._handlers: dict[str, tuple[Handler, Function]] = {}

    def setup(self, function: F) -> F:
        """Run before the first call. Setups run in the order of their definition.

        In a generator, what follows the `yield` is a cleanup, so `with` blocks work around that.
        """
        self._lifetime.append((function, True))
        return function

    def cleanup(self, function: F) -> F:
        """Run when the worker stops, if every setup finished. Cleanups run in reverse order."""
        self._lifetime.append((function, False))
        return function

    @overload
    def tool(self, function: F, /) -> F: ...

    @overload
    def tool(
        self,
        /,
        *,
        name: str | None = None,
        title: str | None = None,
        annotations: Mapping[str, bool | str] | None = None,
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
        name: str | None = None,
        title: str | None = None,
        annotations: Mapping[str, bool | str] | None = None,
        timeout: float | None = 300,
        stall_timeout: float | None = None,
        retries: int = 3,
        retry_on_crash: bool = False,
    ) -> F | Callable[[F], F]:
        """Offer a function as the tool `PLUGIN.NAME`, where `name` defaults to the function's.

        A generator's items are streamed to a caller that asks for that, and are otherwise a list.
        `title` and `annotations`, such as `{"readOnlyHint": True}`, are shown to MCP clients.

        `timeout` bounds each attempt. An attempt that aborts, or reports no progress for
        `stall_timeout`, is tried again up to `retries` times. After a crash a plain call is
        tried again only with `retry_on_crash`, since it may have had its effect.
        """
        if type(retries) is not int or not 0 <= retries < 10**9:
            raise ValueError(f"retries must be a whole number from 0 up, not {retries!r}")

        def register(function: F) -> F:
            if not hasattr(function, "__name__"):
                hint = f"; write name={function!r}" if isinstance(function, str) else ""
                raise TypeError(f"@plugin.tool takes a named function, not {function!r}{hint}")
            key = function.__name__ if name is None else _name(name)
            if key in self._handlers:
                raise ValueError(f"two tools are named {key!r}; rename one of them")
            handler = Handler(
                key=key,
                name=key,
                hook=False,
                coroutine=is_coroutine(function),
                timeout=_seconds("timeout", timeout),
                stall_timeout=_seconds("stall_timeout", stall_timeout),
                retries=retries,
                retry_on_crash=bool(retry_on_crash),
                title=None if title is None else _title(title),
                annotations={} if annotations is None else _annotations(annotations),
            )
            self._handlers[key] = (handler, function)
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

    def every(self, seconds: float, *, timeout: float | None = 300) -> Callable[[F], F]:
        """Run a function, which takes a context or nothing, once in so many seconds.

        It runs in the live generation, on one replica, and never overlaps itself. A swap does not
        reset its clock. `timeout` bounds each run, and a failure is logged as `every_failed`.
        """
        if isinstance(seconds, bool) or not (
            isinstance(seconds, int | float) and 0 < seconds < 1e9
        ):
            raise ValueError(
                f"write @plugin.every(SECONDS), with a number above 0, not {seconds!r}"
            )

        def register(function: F) -> F:
            if not hasattr(function, "__name__"):
                raise TypeError(f"@plugin.every takes a named function, not {function!r}")
            if (key := f"every#{function.__name__}") in self._handlers:
                raise ValueError(
                    f"two `every` functions are named {function.__name__!r}; rename one"
                )
            handler = Handler(
                key=key,
                name=function.__name__,
                hook=False,
                coroutine=is_coroutine(function),
                timeout=_seconds("timeout", timeout),
                every=float(seconds),
            )
            self._handlers[key] = (handler, function)
            return function

        return register


def _name(given: object) -> str:
    """What every MCP client takes as it is. A dot sets off the plugin's name, and `$` hides."""
    if not isinstance(given, str) or not re.fullmatch(rf"(?a)[\w-]{{1,{_LONGEST_NAME}}}", given):
        raise ValueError(
            f"a tool's name must be 1 to {_LONGEST_NAME} of the characters A-Z, a-z, 0-9, _ and -, "
            f"not {given!r:.100}; the plugin's name is put before it, and title= takes any text"
        )
    return str.__str__(given)


def _title(given: object) -> str:
    is_line = isinstance(given, str) and given.strip() and printable(given) == given
    if not is_line or len(title := str.__str__(given)) > _LONGEST_TITLE:
        raise ValueError(
            f"a tool's title must be one line of 1 to {_LONGEST_TITLE} characters, "
            f"not {given!r:.100}; longer text belongs in the docstring"
        )
    return title


def _annotations(given: object) -> dict[str, object]:
    """A client ignores a misspelt hint in silence, and may drop a server over a mistyped one."""
    if not isinstance(given, Mapping):
        raise TypeError(
            f'annotations= takes a dict such as {{"readOnlyHint": True}}, not {given!r:.100}'
        )
    for key, value in given.items():
        if key not in (known := (*_HINTS, "title")):
            hint = did_you_mean(str(key), known) or f" They are {', '.join(known)}."
            raise ValueError(f"{key!r:.100} is none of a tool's annotations.{hint}")
        if key != "title" and not isinstance(value, bool):
            raise TypeError(f"the annotation {key} must be True or False, not {value!r:.100}")
    return {key: _title(value) if key == "title" else value for key, value in given.items()}


def _seconds(name: str, value: object) -> float | None:
    if value is None or value == float("inf"):
        return None
    if isinstance(value, bool) or not isinstance(value, int | float) or not value > 0:
        raise ValueError(f"{name} must be a number of seconds above 0, or None, not {value!r}")
    return float(value)
