from opentelemetry import baggage, context, trace
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import BatchSpanProcessor
from opentelemetry.sdk.trace.export.in_memory_span_exporter import InMemorySpanExporter

provider, exporter = TracerProvider(), InMemorySpanExporter()
provider.add_span_processor(BatchSpanProcessor(exporter))
trace.set_tracer_provider(provider)
context.attach(baggage.set_baggage("region", "north"))


def use():
    with trace.get_tracer("shop").start_as_current_span("sell") as span:
        region = baggage.get_baggage("region")
    provider.force_flush()
    names = [each.name for each in exporter.get_finished_spans()]
    return {"names": names, "region": region, "fresh": [hex(span.get_span_context().trace_id)]}
