"""A trace goes on from the host into its plugins. Both use OpenTelemetry's real SDK."""

import subprocess
import sys
import textwrap

import pytest
from opentelemetry import baggage, context
from opentelemetry.sdk.trace import TracerProvider
from rig import version

from genswap import PluginError, ToolError

tracer = TracerProvider().get_tracer("host")
TRACED = """
from genswap import ToolError
from opentelemetry import baggage, trace
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import SimpleSpanProcessor
from opentelemetry.sdk.trace.export.in_memory_span_exporter import InMemorySpanExporter
exporter, provider = InMemorySpanExporter(), TracerProvider()
provider.add_span_processor(SimpleSpanProcessor(exporter))
trace.set_tracer_provider(provider)
tracer = trace.get_tracer("app")
@plugin.tool
def spans():
    finished = [it for it in exporter.get_finished_spans() if it.name != "app.spans"]
    exporter.clear()
    return {it.name: {
        "id": str(it.context.span_id), "trace": str(it.context.trace_id),
        "parent": it.parent and str(it.parent.span_id), "status": it.status.status_code.name,
        "events": [event.name for event in it.events], **it.attributes,
    } for it in finished}
@plugin.tool
def leaf(): return dict(baggage.get_all())
@plugin.tool
def plain(ctx: Context):
    with tracer.start_as_current_span("inner"): ctx.call("app.leaf")
@plugin.tool
async def coroutine(ctx: AsyncContext):
    with tracer.start_as_current_span("inner"): await ctx.call("app.leaf")
@plugin.tool
def generator(ctx: Context):
    yield 1
    with tracer.start_as_current_span("inner"): yield from ctx.stream("app.leaf")
@plugin.tool
def spawns(ctx: Context): return ctx.spawn("app.leaf")
@plugin.tool
def fail(expected: bool): raise ToolError("No", kind="refused") if expected else KeyError("k")
"""
UNTRACED = """
@plugin.tool
def relay(ctx: Context):
    ctx.call("app.leaf")
    return [name for name in sys.modules if name.startswith("opentelemetry")]
"""


@pytest.fixture(scope="module")
def client(shared_rig):
    return shared_rig.serve(app=TRACED, other=UNTRACED)


def traced(client, action):
    """The ID of the host's span, and the plugin's spans by name. All must be of one trace."""
    client.call("app.spans")
    with tracer.start_as_current_span("request") as span:
        action()
    spans, host = client.call("app.spans"), span.get_span_context()
    assert {each["trace"] for each in spans.values()} == {str(host.trace_id)}
    return str(host.span_id), spans


@pytest.mark.parametrize("tool", ["app.plain", "app.coroutine", "app.generator"])
def test_each_handler_runs_in_a_child_of_its_callers_span(client, tool):
    host, spans = traced(client, lambda: client.call(tool))
    assert spans[tool]["parent"] == host
    assert spans["inner"]["parent"] == spans[tool]["id"]
    assert spans["app.leaf"]["parent"] == spans["inner"]["id"]
    assert spans[tool]["genswap.generation"] == client.status().generation


def test_a_job_and_its_child_stay_in_the_trace(client):
    host, spans = traced(
        client, lambda: client.job(client.start("app.spawns", durable=True).result()).result()
    )
    assert spans["app.spawns"]["parent"] == host
    assert spans["app.leaf"]["parent"] == spans["app.spawns"]["id"]


def test_a_plugin_without_opentelemetry_passes_the_trace_on_and_loads_none_of_it(client):
    loaded = []
    host, spans = traced(client, lambda: loaded.extend(client.call("other.relay")))
    assert spans["app.leaf"]["parent"] == host and loaded == []


@pytest.mark.parametrize(
    ("error", "marks"),
    [
        (PluginError, ("ERROR", ["exception"], "PLUGIN_ERROR")),
        (ToolError, ("UNSET", [], "refused")),
    ],
)
def test_only_a_bug_makes_the_span_an_error(client, error, marks):
    def call():
        with pytest.raises(error):
            client.call("app.fail", {"expected": error is ToolError})

    span = traced(client, call)[1]["app.fail"]
    assert (span["status"], span["events"], span["error.type"]) == marks


def test_a_call_with_no_span_begins_a_trace_of_its_own(client):
    traced(client, lambda: client.call("app.leaf"))
    client.call("app.leaf")
    assert client.call("app.spans")["app.leaf"]["parent"] is None


@pytest.mark.parametrize(("size", "arrives"), [(10, True), (4000, False)])
def test_baggage_travels_unless_it_is_too_long_for_a_header(client, size, arrives):
    got = {}
    token = context.attach(baggage.set_baggage("note", "x" * size))
    try:
        traced(client, lambda: got.update(client.call("app.leaf", meta={"k": "x" * 4000})))
    finally:
        context.detach(token)
    assert got == ({"note": "x" * size} if arrives else {})


def test_a_call_has_the_baggage_of_the_plugins_start_but_not_its_span(rig):
    start = """
    from opentelemetry import context
    context.attach(baggage.set_baggage("region", "north"))
    context.attach(trace.set_span_in_context(tracer.start_span("left open")))
    """
    client = rig.serve(app=TRACED + textwrap.dedent(start))
    assert client.call("app.leaf") == {"region": "north"}
    assert client.call("app.spans")["app.leaf"]["parent"] is None


def test_a_host_that_has_not_imported_it_does_not_load_it(rig):
    rig.serve(app=version(1))
    host = "import genswap, sys; genswap.Client('state').call('app.version'); print(*sys.modules)"
    loaded = subprocess.check_output([sys.executable, "-c", host], cwd=rig.folder, text=True)
    assert "zmq" in loaded and "opentelemetry" not in loaded
