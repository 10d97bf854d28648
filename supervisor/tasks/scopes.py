"""Every task starts in a scope, which can cancel it and which hears of its failure.

Scopes form a tree under the supervisor's own. A deploy, a seat and the hooks of one call each
have a scope, and cancel it when they end, so no task outlives what it was started for.

A task is a coroutine that awaits only promises. Cancelling closes it at its `await`, so its
`finally` blocks run but may not wait. Undoing that has to wait belongs in the enclosing scope.
"""

from __future__ import annotations

from collections.abc import Callable, Coroutine, Iterator
from typing import Any, Self, TypeVar

from ...protocol.errors import CallCancelledError, GenswapError
from .promises import Promise

T = TypeVar("T")
# This is told the name of a scope, and an error there that no waiter will handle.
Report = Callable[[str, Exception], None]


class _Task:
    __slots__ = ("coroutine", "is_running", "result")

    def __init__(self, coroutine: Coroutine[Any, Any, Any], result: Promise[Any] | None) -> None:
        self.coroutine = coroutine
        self.result = result
        self.is_running = False


class Scope:
    """Use it in a `with` block, or call `cancel` when its owner ends."""

    def __init__(self, name: str, report: Report) -> None:
        self.name = name
        self.is_cancelled = False
        self._report = report
        self._fails_together = False
        self._parent: Scope | None = None
        self._children: dict[Scope, None] = {}
        self._tasks: dict[_Task, None] = {}
        self._cause: GenswapError | None = None

    def child(self, name: str, fails_together: bool = False) -> Scope:
        """A scope that ends with this one at the latest.

        With `fails_together`, the failure of a background task cancels the whole scope with that
        error, as in a trio nursery. Otherwise it is reported, and the other tasks go on.
        """
        child = Scope(name, self._report)
        child._fails_together = fails_together
        if self.is_cancelled:
            child.cancel(self._cause)
        else:
            child._parent, self._children[child] = self, None
        return child

    def run(self, coroutine: Coroutine[Any, Any, T]) -> Promise[T]:
        """Start a task whose result, or error, the caller takes."""
        result: Promise[T] = Promise()
        self._begin(_Task(coroutine, result))
        return result

    def start(self, coroutine: Coroutine[Any, Any, object]) -> None:
        """Start a background task. Nobody waits for it, so its error goes to this scope."""
        self._begin(_Task(coroutine, None))

    def cancel(self, cause: GenswapError | None = None) -> None:
        """End every task here and below. Whoever waits for one gets `cause`."""
        if self.is_cancelled:
            return
        if self._parent is not None:
            del self._parent._children[self]
        stopped = []
        for scope in list(self.walk()):
            scope.is_cancelled, scope._cause, scope._children = True, cause, {}
            # A task that is running just now has set this off, and ends at its next wait.
            waiting = [task for task in scope._tasks if not task.is_running]
            for task in waiting:
                del scope._tasks[task]
            stopped += waiting
        self._close(stopped)

    def walk(self) -> Iterator[Scope]:
        """This scope and those below it."""
        yield self
        for child in self._children:
            yield from child.walk()

    def tasks(self) -> list[Coroutine[Any, Any, Any]]:
        """This scope's own tasks that have not ended."""
        return [task.coroutine for task in self._tasks]

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.cancel()

    def _begin(self, task: _Task) -> None:
        if self.is_cancelled:
            self._close([task])
        else:
            self._tasks[task] = None
            self._step(task)

    def _step(self, task: _Task) -> None:
        if task not in self._tasks:
            return  # It was cancelled while it waited.
        task.is_running = True
        try:
            awaited = task.coroutine.send(None)
        except StopIteration as stop:
            value, error = stop.value, None
        except Exception as raised:
            value, error = None, raised
        else:
            task.is_running = False
            if self.is_cancelled:
                del self._tasks[task]
                self._close([task])
            else:
                awaited.then(lambda _: self._step(task))
            return
        del self._tasks[task]
        if error is not None:
            self._fail(task, error)
        elif task.result is not None:
            task.result.keep(value)

    def _fail(self, task: _Task, error: Exception) -> None:
        if isinstance(error, GenswapError):
            failure = error.with_traceback(None)
            if task.result is None and not self._fails_together:
                self._report(self.name, error)
        else:
            # This is a bug. It is always reported, and nobody is left waiting because of it.
            failure = GenswapError(f"The supervisor failed: {error!r}.")
            self._report(self.name, error)
        if task.result is not None:
            task.result.fail(failure)
        elif self._fails_together:
            self.cancel(failure)

    def _close(self, tasks: list[_Task]) -> None:
        """All of them are closed before any waiter hears, so a waiter finds none still alive."""
        for task in tasks:
            try:
                task.coroutine.close()
            except Exception as bug:
                self._report(self.name, bug)
        for task in tasks:
            if task.result is not None:
                task.result.fail(self._cause or CallCancelledError(f"The {self.name} has ended."))
