"""Runs attempts. Each `Run` gets exactly one `Ending`, whatever the handler does."""

from __future__ import annotations

import asyncio
import contextlib
import inspect
import os
from collections.abc import AsyncIterator, Callable, Coroutine, Generator, Iterator
from concurrent import futures
from contextvars import Context
from functools import partial
from queue import Empty, SimpleQueue
from types import AsyncGeneratorType, GeneratorType
from typing import Any

from ..protocol import errors, messages, traces, values
from ..protocol.errors import GenswapError
from ..protocol.outcomes import Reason
from ..protocol.system import shortages
from .activity import Activity, Home
from .ending import end_fork
from .failures import Failures, describe, sentence, summary
from .observing.breakpoints import current_activity
from .observing.spans import Span, begin_span
from .plugin import Abort, Deny, Plugin
from .signatures.binding import HookSignature, Signature, ToolSignature
from .signatures.wrappers import is_awaitable
from .streams.outlet import Outlet, Post, Unsendable
from .threads.contexts import StartingContext
from .threads.lanes import Work

_ABORTS = (Abort, asyncio.CancelledError, futures.CancelledError, ConnectionAbortedError)
_GENERATORS = (GeneratorType, AsyncGeneratorType)
_YIELD_THEM = "To send its items, write `yield from` in place of `return`, or yield in `async for`."


def examine(plugin: Plugin) -> tuple[list[messages.Handler], dict[str, Signature]]:
    """What the supervisor must know of each handler, and how to call it, by key."""
    handlers = []
    signatures: dict[str, Signature] = {}
    for key, (handler, function) in plugin._handlers.items():
        if handler.hook:
            signatures[key] = HookSignature(function)
        elif handler.every:
            signatures[key] = Signature(function)
        else:
            tool = signatures[key] = ToolSignature(function, handler.name)
            handler.description = describe(inspect.cleandoc(function.__doc__ or ""))
            handler.input_schema, handler.output_schema = tool.input_schema, tool.output_schema
        handlers.append(handler)
    return handlers, signatures


class Runner:
    """`submit` runs work on a handler's thread, and `spawn` runs a coroutine on the event loop."""

    def __init__(
        self,
        home: Home,
        revision: str,
        signatures: dict[str, Signature],
        failures: Failures,
        submit: Callable[[Work], None],
        spawn: Callable[[Coroutine[Any, Any, None], Context], None],
        reply: Callable[[messages.Ending | messages.Yielded], None],
        send_soon: Post,
        has_one_thread: bool,
    ) -> None:
        self._reply = reply
        self._send_soon = send_soon
        self._has_one_thread = has_one_thread
        self._pid = os.getpid()
        self._home = home
        self._revision = revision
        self._signatures = signatures
        self._failures = failures
        self._submit = submit
        self._spawn = spawn
        self._admitted: dict[int, messages.Admit] = {}
        self._spans: dict[int, Span | None] = {}  # By attempt.
        self._emptied: SimpleQueue[None] | None = None
        self.context = StartingContext()
        self.running: dict[int, Activity] = {}

    def offer(self, plugin: Plugin) -> list[messages.Handler]:
        """Add a command's tools, which bring their schemas and take their arguments as one map."""
        for key, (_, function) in plugin._handlers.items():
            self._signatures[key] = HookSignature(function)
        return [handler for handler, _ in plugin._handlers.values()]

    def has_coroutines(self) -> bool:
        return any(each.coroutine for each in self._signatures.values())

    def admit(self, admit: messages.Admit) -> None:
        self._admitted = {key: each for key, each in self._admitted.items() if key in admit.keep}
        if admit.revision == self._revision:
            self._admitted[admit.stamp] = admit

    def start(self, run: messages.Run) -> None:
        admitted = self._admitted.get(run.stamp)
        if admitted is None or admitted.generation != run.generation:
            self._reply(_raised(run, Reason.ERROR, self._stale(run)))
            return
        activity = Activity(self._home, run.generation, admitted.settings, run.timeout, run)
        activity.isolated = run.key.startswith("settings#")
        signature = self._signatures[run.key]
        self.running[run.attempt] = activity
        context = self.context.copy()
        try:
            if signature.wrapper.runs_on_loop:
                self._spawn(self._run_on_loop(activity, run, signature), context)
            else:
                self._submit(partial(self._run_on_thread, context, activity, run, signature))
        except RuntimeError as error:
            self._refuse_for_want_of_thread(run, error)

    def settle(self, seconds: float) -> None:
        """Give handlers that were told to stop a moment to unwind."""
        self._emptied = SimpleQueue()
        if self.running:
            with contextlib.suppress(Empty):
                self._emptied.get(timeout=seconds)

    def _run_on_thread(
        self, context: Context, activity: Activity, run: messages.Run, signature: Signature
    ) -> None:
        # A context can be in use on one thread only, so this one leaves it before the loop begins.
        if (rest := context.run(self._call_plain, context, activity, run, signature)) is not None:
            try:
                self._spawn(rest, context)
            except RuntimeError as error:
                self._refuse_for_want_of_thread(run, error)

    def _call_plain(
        self, context: Context, activity: Activity, run: messages.Run, signature: Signature
    ) -> Coroutine[Any, Any, None] | None:
        """Finishes the attempt, or returns the part of it that is left for the event loop."""
        awaitable = None
        try:
            result = signature.function(**self._arguments(activity, run, signature))
        except BaseException as error:
            if not signature.wrapper.wants_loop(error):
                self._finish(self._judge(activity, run, signature, error))
                return None
        else:
            if type(result) is GeneratorType and signature.may_yield:
                self._pour(context, activity, run, signature, result)
                return None
            if not (is_awaitable(result) or type(result) is AsyncGeneratorType):
                self._finish(self._returned(run, signature, result))
                return None
            awaitable = result
        # The wrapper has shown that it does not block, so later calls go straight to the loop.
        signature.wrapper.runs_on_loop = signature.coroutine
        return self._run_on_loop(activity, run, signature, awaitable)

    def _pour(
        self,
        context: Context,
        activity: Activity,
        run: messages.Run,
        signature: Signature,
        generator: Generator[Any, None, Any],
    ) -> None:
        def ended(error: BaseException | None) -> None:
            if error is None:
                self._finish(self._exhausted(run))
            else:
                self._finish(self._judge(activity, run, signature, error))

        def submit(work: Work) -> None:
            self._submit(partial(context.run, work))

        outlet = self._outlet(activity, run)
        outlet.pour_on_thread(generator, ended, submit if self._has_one_thread else None)

    def _outlet(self, activity: Activity, run: messages.Run) -> Outlet:
        return Outlet(activity, run, self._reply, self._send_soon)

    def _exhausted(self, run: messages.Run) -> messages.Exhausted:
        if os.getpid() != self._pid:
            end_fork(None)
        return messages.Exhausted(run.attempt)

    async def _run_on_loop(
        self, activity: Activity, run: messages.Run, signature: Signature, result: object = None
    ) -> None:
        """`result` is what the function returned, if it has been called already."""
        activity.task = asyncio.current_task()
        try:
            activity.check()
            if result is None:
                result = signature.function(**self._arguments(activity, run, signature))
            if is_awaitable(result):
                result = await result
            if isinstance(result, _GENERATORS) and signature.may_yield:
                await self._outlet(activity, run).pour_on_loop(result)
                ending: messages.Ending = self._exhausted(run)
            else:
                ending = self._returned(run, signature, result)
        except BaseException as error:
            ending = self._judge(activity, run, signature, error)
        self._finish(ending)

    def _refuse_for_want_of_thread(self, run: messages.Run, error: RuntimeError) -> None:
        message = f"The worker has no thread for the call: {error}."
        refusal = errors.OverloadedError(message, shortages.PROCESSES.remedy)
        self._finish(_raised(run, Reason.ERROR, refusal))

    def _arguments(
        self, activity: Activity, run: messages.Run, signature: Signature
    ) -> dict[str, Any]:
        """Call this in the handler's own context, where any span must become the current one."""
        activity.check()
        if traces.are_wanted() and run.attempt not in self._spans:
            self._spans[run.attempt] = begin_span(f"{self._home.plugin}.{signature.name}", run)
        if self._home.is_debugged:
            current_activity.set(activity)
        try:
            return signature.bind(activity, values.unpack(run.payload))
        except GenswapError as error:
            activity.pass_on(error)
            raise

    def _returned(
        self, run: messages.Run, signature: Signature, result: object
    ) -> messages.Returned | messages.Raised:
        if os.getpid() != self._pid:
            end_fork(None)
        try:
            return messages.Returned(run.attempt, values.pack_payload(result))
        except BaseException as error:
            has_items = signature.may_yield and isinstance(result, Iterator | AsyncIterator)
            remedy = _YIELD_THEM if has_items else None
            return self._unsendable(run, f"{signature.name} returned", error, remedy)

    def _unsendable(
        self, run: messages.Run, deed: str, error: BaseException, remedy: str | None = None
    ) -> messages.Raised:
        cause = error.message if isinstance(error, GenswapError) else summary(error)
        message = f"{self._home.plugin}.{deed} what cannot be sent. {cause}"
        failure = self._failures.plugin_error(error, message)
        if isinstance(error, GenswapError):
            failure.remedy = remedy or error.remedy
        return _raised(run, Reason.ERROR, failure)

    def _judge(
        self, activity: Activity, run: messages.Run, signature: Signature, error: BaseException
    ) -> messages.Raised:
        """The ending for what a handler raised. Only the supervisor can call it a cancel."""
        if os.getpid() != self._pid:
            end_fork(error)
        if isinstance(error, Unsendable) and error.__cause__ is not None:
            return self._unsendable(run, f"{signature.name} yielded", error.__cause__)
        if span := self._spans.get(run.attempt):
            span.error = error
        name = f"{self._home.plugin}.{signature.name}"
        cause = error
        while isinstance(cause, BaseExceptionGroup) and len(set(map(type, cause.exceptions))) == 1:
            cause = cause.exceptions[0]  # A task group's wrapping does not change the meaning.
        if isinstance(cause, GenswapError) and cause in (activity.passed_on or ()):
            return _raised(run, Reason.ERROR, cause)
        if isinstance(cause, errors.ToolError):
            try:
                return _raised(run, Reason.ERROR, self._failures.tool_error(cause))
            except Exception as problem:
                return self._unsendable(run, f"{signature.name} put in a ToolError", problem)
        if isinstance(cause, Deny):
            message = sentence(f"{self._home.plugin} denied the call: {describe(cause) or 'no'}")
            denial = errors.DeniedError(message, details={"plugin": self._home.plugin})
            return _raised(run, Reason.ERROR, denial)
        failure = self._failures.plugin_error(error, f"{name} raised {summary(cause)}")
        if isinstance(cause, _ABORTS):
            delay = cause.retry_after if isinstance(cause, Abort) else None
            return _raised(run, Reason.ABORT, failure, None if delay is None else float(delay))
        return _raised(run, Reason.ERROR, failure)

    def _stale(self, run: messages.Run) -> GenswapError:
        served = next((each.generation for each in reversed(self._admitted.values())), None)
        return errors.PluginBundleStaleError(
            f"The worker of {self._home.plugin} does not serve generation {run.generation}.",
            details={"loaded": run.generation, "deployed": served},
        )

    def _finish(self, reply: messages.Ending) -> None:
        self.running.pop(reply.attempt).end()
        if self._spans and (span := self._spans.pop(reply.attempt, None)):
            span.end(reply)
        self._reply(reply)
        if self._emptied is not None and not self.running:
            self._emptied.put(None)


def _raised(
    run: messages.Run, reason: Reason, error: GenswapError, retry_after: float | None = None
) -> messages.Raised:
    return messages.Raised(run.attempt, reason, errors.to_wire(error), retry_after)
