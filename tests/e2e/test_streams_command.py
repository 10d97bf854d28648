"""Streams as an operator sees them: `genswap call --stream`, the status and the metrics."""

import contextlib
import http.client
import json
import signal
import subprocess
import uuid

import pytest
from commands import GENSWAP
from prometheus_client.parser import text_string_to_metric_families
from rig import PATIENCE, until

APP = """
import itertools

@plugin.tool
def mixed(): yield from ["plain", "two\\nlines", "", "\\x1b[31m", {"a": [1, None]}, 2.5, None]

@plugin.tool
def count(n: int, ctx: Context, fails: bool = False):
    ctx.progress("begun")
    yield from range(n)
    if fails: raise ValueError("out of tokens")

@plugin.tool
def endless(tag: str):
    try: yield from itertools.count()
    finally: note(tag)

@plugin.tool
def sleepy(tag: str, ctx: Context):
    try:
        yield 0
        ctx.sleep(600)
    finally: note(tag)

@plugin.tool
def asks(ctx: Context):
    yield "before"
    ctx.ask("More?")
"""
MIXED = ["plain", "two\nlines", "", "\x1b[31m", {"a": [1, None]}, 2.5, None]


@pytest.fixture(scope="module")
def served(shared_rig):
    shared_rig.plugin("app", APP)
    shared_rig.start("--http", "127.0.0.1:0")
    return shared_rig


@contextlib.contextmanager
def following(rig, tool, *words):
    """The command, once it has printed its first item. The generator must be closed afterwards."""
    tag = uuid.uuid4().hex
    command = [*GENSWAP, "call", "--state", rig.state, "--stream", tool, f"tag={tag}", *words]
    pipes = {"stdin": subprocess.DEVNULL, "stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
    with subprocess.Popen(command, text=True, **pipes) as process:
        try:
            assert process.stdout.readline() == "0\n"
            yield process
        finally:
            process.kill()
    rig.noted(tag)


def metrics(rig):
    link = http.client.HTTPConnection("127.0.0.1", rig.logged("serving_http")["port"])
    with contextlib.closing(link):
        link.request("GET", "/metrics")
        families = text_string_to_metric_families(link.getresponse().read().decode())
    samples = [sample for family in families for sample in family.samples]
    return {(each.name, *each.labels.values()): each.value for each in samples}


def test_each_item_takes_one_line_and_cannot_steer_the_terminal(served):
    lines = served.cli("call", "--stream", "app.mixed").stdout.splitlines()
    assert len(lines) == len(MIXED) and "\x1b" not in lines[3]
    assert lines[:3] == ["plain", "two\\nlines", ""] and json.loads(lines[4]) == MIXED[4]


def test_with_json_each_line_is_one_value(served):
    lines = served.cli("call", "--stream", "--json", "app.mixed").stdout.splitlines()
    assert [json.loads(line) for line in lines] == MIXED


def test_without_the_flag_the_result_is_the_list(served):
    assert served.json("call", "app.mixed") == MIXED


def test_progress_and_an_error_go_to_stderr_and_the_items_stay(served):
    done = served.cli("call", "--stream", "app.count", "n=2", "fails=true", code=1)
    assert done.stdout == "0\n1\n"
    assert done.stderr.startswith("progress: begun\n") and "out of tokens" in done.stderr


def test_with_json_an_error_is_the_last_line(served):
    done = served.cli("call", "--stream", "--json", "app.count", "n=2", "fails=true", code=1)
    *items, last = map(json.loads, done.stdout.splitlines())
    assert (items, last["error"]["code"]) == ([0, 1], "PLUGIN_ERROR")


def test_with_no_terminal_an_ask_is_declined(served):
    done = served.cli("call", "--stream", "app.asks", code=1)
    assert done.stdout == "before\n" and "DECLINED" in done.stderr


def test_a_job_cannot_be_streamed(served):
    assert "--durable" in served.cli("call", "--stream", "--durable", "app.mixed", code=2).stderr


@pytest.mark.parametrize("words", [(), ("--json",)], ids=["text", "json"])
def test_a_pipe_that_closes_as_head_does_ends_the_command_quietly(served, words):
    with following(served, "app.endless", *words) as process:
        process.stdout.close()
        process.wait(PATIENCE)
        assert process.stderr.read() == ""


def test_ctrl_c_cancels_the_stream(served):
    with following(served, "app.sleepy") as process:
        process.send_signal(signal.SIGINT)
        said = process.communicate(timeout=PATIENCE)[1]
        assert process.returncode and "CANCELLED" in said and "Traceback" not in said


def test_the_status_and_the_metrics_count_open_streams(served):
    until(lambda: served.client.status().streams == 0)
    with served.client.stream("app.endless", {"tag": "counted"}) as items:
        next(items)
        assert served.json("status")["streams"] == metrics(served)["genswap_open_streams",] == 1
        assert "Open streams: 1" in served.cli("status").stdout
    assert served.client.status().streams == metrics(served)["genswap_open_streams",] == 0


def test_the_metrics_count_items(served):
    key = ("genswap_stream_items_total", "app.count")
    before = metrics(served).get(key, 0)
    assert len(list(served.client.stream("app.count", {"n": 40}))) == 40
    assert metrics(served)[key] == before + 40
