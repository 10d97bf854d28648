"""Keeps the values of the overlay and the env file out of what plugins say.

A library's error often quotes the address or the key that it was given, and would take that into
the log, a receipt, `status` and a job's record.
"""

from __future__ import annotations

import json
import os
from typing import Any, TypeVar, cast
from urllib.parse import quote, quote_plus

from ...protocol import messages

_SHORTEST = 8  # A shorter value, such as `true` or `info`, is a part of too much other text.
T = TypeVar("T")


class Secrets:
    def __init__(self) -> None:
        # Each text has the name that stands in for it, and the longest come first. None is ever
        # forgotten, since an old worker may still have it.
        self._names: dict[str, str] = {}

    def __bool__(self) -> bool:
        return bool(self._names)

    def learn(self, values: dict[str, Any]) -> None:
        """The loop may be reading the names meanwhile, so they are replaced whole."""
        names = dict(self._names)
        unseen = list(values.items())
        while unseen:
            name, value = unseen.pop()
            if isinstance(value, dict):
                unseen += value.items()
            elif isinstance(value, list):
                unseen += [(name, item) for item in value]
            elif isinstance(value, str | int):
                for line in map(str.strip, str(value).splitlines()):  # Output comes by the line.
                    if len(line) >= _SHORTEST:
                        names |= dict.fromkeys(_forms_of(line), f"[hidden: {name}]")
        self._names = dict(sorted(names.items(), key=lambda item: -len(item[0])))

    def hide_in(self, message: messages.FromWorker) -> None:
        """What a plugin gives on purpose stays as it is, such as a result or a ToolError's data."""
        if isinstance(message, messages.Log):
            message.fields = {key: self.hide(each) for key, each in message.fields.items()}
        elif isinstance(message, messages.StartFailed):
            message.message, message.traceback = map(
                self.hide, (message.message, message.traceback)
            )
            message.remedy = self.hide(message.remedy)
        elif isinstance(message, messages.Raised):
            for fields in (message.error, message.error["details"]):
                for key in fields.keys() & {"message", "remedy", "traceback"}:
                    fields[key] = self.hide(fields[key])

    def hide(self, said: T) -> T:
        """A text, or the texts in a map at any depth, with a name in place of each value."""
        if isinstance(said, dict):
            return cast(T, {self.hide(key): self.hide(each) for key, each in said.items()})
        if not isinstance(said, str):
            return cast(T, self._names.get(str(said), said)) if type(said) is int else said
        text: str = said
        for secret, name in self._names.items():
            text = text.replace(secret, name)
        return cast(T, text)


def _forms_of(secret: str) -> set[str]:
    """As it is, and as `repr`, JSON and a URL would have it."""
    forms = {secret, repr(secret)[1:-1], json.dumps(secret)[1:-1]}
    data = os.fsencode(secret)
    return forms | {quote(data), quote(data, safe=""), quote_plus(data)}
