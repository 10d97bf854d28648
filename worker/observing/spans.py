"""The span of one attempt, for a plugin that has imported OpenTelemetry."""

from __future__ import annotations

import contextlib
from typing import TYPE_CHECKING

from ...protocol import messages, values

if TYPE_CHECKING:
    from opentelemetry import trace


def begin_span(name: str, run: messages.Run) -> Span | None:
    """It becomes the current span and stays so, since each attempt has a context of its own."""
    from opentelemetry import context, trace

    if not run.generation:  # This is a spare's rehearsal, which must leave no trace.
        return None
    # Baggage that the import or a setup has set stays. A span that one has left open is no parent.
    parent = trace.set_span_in_context(trace.INVALID_SPAN)
    if run.trace is not None:
        from opentelemetry import propagate  # This is slow, since it reads all entry points.

        parent = propagate.extract(values.unpack(run.trace), parent)
    elif isinstance(trace.get_tracer_provider(), trace.ProxyTracerProvider):
        return None  # Some library has imported OpenTelemetry, and nobody uses it.
    attributes: dict[str, str | int] = {
        "genswap.generation": run.generation,
        "genswap.call_id": run.call_id,
        "genswap.attempt": run.number,
    }
    span = trace.get_tracer("genswap").start_span(name, parent, trace.SpanKind.SERVER, attributes)
    context.attach(trace.set_span_in_context(span, parent))
    return Span(span)


class Span:
    def __init__(self, span: trace.Span) -> None:
        self._span = span
        self.error: BaseException | None = None  # What the handler raised.

    def end(self, ending: messages.Ending) -> None:
        """A failing exporter must not cost the call its reply, so this never raises."""
        with contextlib.suppress(Exception):
            if isinstance(ending, messages.Raised):
                self._note_failure(ending)
        with contextlib.suppress(Exception):
            self._span.end()

    def _note_failure(self, ending: messages.Raised) -> None:
        from opentelemetry.trace import StatusCode

        span, details = self._span, ending.error["details"]
        span.set_attribute("error.type", details.get("kind", ending.error["code"]))
        if "kind" not in details:  # A ToolError is the caller's to judge, as HTTP's 404 is.
            span.set_status(StatusCode.ERROR, ending.error["message"])
            if self.error is not None:
                span.record_exception(self.error)
