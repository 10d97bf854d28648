"""Metrics, probes and systemd."""

import contextlib
import http.client
import shutil
import socket
import subprocess
import sys
import tempfile

import psutil
import pytest
from prometheus_client.parser import text_string_to_metric_families
from rig import REPO, until, version

import genswap


def get(rig, path):
    link = http.client.HTTPConnection("127.0.0.1", rig.logged("serving_http")["port"])
    with contextlib.closing(link):
        link.request("GET", path)
        response = link.getresponse()
        return response.status, response.read().decode()


def test_probes_and_metrics(rig):
    rig.config("drain_budget = 0.5")
    hangs = """
    gate("go")
    @plugin.cleanup
    def down(): time.sleep(600)
    @plugin.tool
    def die(): os._exit(1)
    """
    rig.plugin("app", version(1, hangs))
    rig.launch("--http", "127.0.0.1:0")
    assert [get(rig, path)[0] for path in ("/healthz", "/readyz", "/other")] == [200, 503, 404]
    rig.open("go")
    until(lambda: get(rig, "/readyz")[0] == 200)
    for client, tool in (
        (rig.client, "die"),
        (rig.client, "nope"),
        (genswap.Client(rig.state, generation="0"), "x"),
    ):
        with pytest.raises(genswap.GenswapError):
            client.call(f"app.{tool}")
    rig.client.call("app.version")
    rig.deploy(app=version(2))
    rig.logged("drain_budget_exceeded")
    samples = {
        (sample.name.removeprefix("genswap_"), *sample.labels.values()): sample.value
        for family in text_string_to_metric_families(get(rig, "/metrics")[1])
        for sample in family.samples
    }
    for key in (
        ("calls_total", "completed", "returned", "app.version"),
        ("calls_total", "failed", "crash", "app.die"),
        ("calls_total", "failed", "error", "unknown"),
        ("call_seconds_count", "app.version"),
        ("stale_refusals_total",),
        ("worker_restarts_total", "app"),
        ("drain_overruns_total", "app"),
    ):
        assert samples[key] == 1
    assert samples["swaps_total", "live"] == samples["swap_seconds_count",] == 2


def test_no_port_is_opened_unless_asked_for(rig):
    rig.serve(app=version(1))
    assert psutil.Process(rig.process.pid).net_connections("inet") == []


def test_systemd_hears_of_readiness_and_of_the_stop(rig):
    rig.plugin("app", "@plugin.tool\ndef sees(): return 'NOTIFY_SOCKET' in os.environ")
    with (
        tempfile.TemporaryDirectory() as short,
        socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as ear,
    ):
        ear.bind(f"{short}/notify")
        rig.launch(env={"NOTIFY_SOCKET": f"{short}/notify"})
        assert ear.recv(100).startswith(b"STATUS=Serving") and ear.recv(100) == b"READY=1"
        assert rig.client.call("app.sees") is False
        rig.stop()
        assert ear.recv(100) == b"STOPPING=1"


@pytest.mark.skipif(not shutil.which("systemd-analyze"), reason="needs systemd")
def test_the_unit_file_passes_systemd_analyze(rig):
    unit = (REPO / "examples/operations/genswap.service").read_text()
    path = rig.file("genswap.service", unit.replace("/opt/genswap", sys.prefix), rig.folder)
    checked = subprocess.run(["systemd-analyze", "verify", path], capture_output=True, text=True)
    assert checked.returncode == 0 and "genswap" not in checked.stderr, checked.stderr
