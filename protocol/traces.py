"""Carries OpenTelemetry's context with a call. A process that has not imported it never does."""

from __future__ import annotations

import sys

_MOST_BYTES = 2048  # This leaves room in a header for `meta` and the other fields.


def are_wanted() -> bool:
    return "opentelemetry.trace" in sys.modules


def current() -> dict[str, str] | None:
    """The current span and baggage, as the configured propagators write them."""
    if not are_wanted():
        return None
    from opentelemetry import context

    if not context.get_current():  # Many a library imports OpenTelemetry, and nobody uses it.
        return None
    from opentelemetry import propagate

    fields: dict[str, str] = {}
    propagate.inject(fields)
    # No call may fail for its trace. The longest field is the baggage, and the span matters more.
    while sum(len(key) + len(value) for key, value in fields.items()) > _MOST_BYTES:
        del fields[max(fields, key=lambda key: len(fields[key]))]
    return fields or None
