"""The context variables that a plugin's start left, of which each call gets a copy."""

from __future__ import annotations

import contextvars
import decimal

_UNSET = object()


class StartingContext:
    def __init__(self) -> None:
        """It is taken from the thread or the task that makes it."""
        self._context = context = contextvars.copy_context()
        self._decimals = [each for each in context.items() if type(each[1]) is decimal.Context]

    def copy(self) -> contextvars.Context:
        context = self._context.copy()
        # `decimal` keeps its settings in an object that is changed in place.
        for variable, settings in self._decimals:
            context.run(variable.set, settings.copy())
        return context

    def take_up(self) -> None:
        """Give the current thread or task these values, beside any others that it has."""
        for variable, value in self._context.items():
            if variable.get(_UNSET) is not value:
                variable.set(value)
