"""transform, emit, call hooks, settings and built-in plugins."""

import os
import signal

import pytest
from rig import until, version

import genswap

ECHO = """
@plugin.tool
def echo(value: int): note(f"ran {value}"); return value
@plugin.tool
def nests(value: int, ctx: Context): return ctx.call("app.echo", {"value": value})
"""


def appends(word):
    return f"@plugin.hook('prompt')\ndef add(value): return [*value, {word!r}]\n"


def test_the_order_is_by_setting_then_name_with_built_ins_outside(rig):
    builtins = rig.folder / "builtins"
    for name in ("early", "a_late"):
        rig.plugin(name, appends(name), builtins)
    rig.file("genswap.toml", "[plugins.early]\norder = -1", builtins)
    rig.config("[plugins.z]\norder = -5\n[plugins.b]\norder = 9")
    for name in "bcdz":
        rig.plugin(name, appends(name))
    rig.plugin("quiet", "@plugin.hook('prompt')\nasync def look(value): pass")
    client = rig.start("--builtins", builtins)
    assert client.transform("prompt", []) == ["early", "z", "c", "d", "b", "a_late"]
    assert (client.transform("unheard", 5), client.emit("unheard", 5)) == (5, {})


def test_a_failure_fails_a_transform_and_harms_no_other_observer(rig):
    client = rig.serve(
        a=appends("a"),
        raises="@plugin.hook('prompt')\ndef no(value): raise ValueError('no')",
        slow="@plugin.hook('prompt', timeout=0.1)\ndef late(value, ctx): ctx.sleep(600)",
        z_dies="@plugin.hook('prompt')\ndef die(value): os._exit(1)",
    )
    with pytest.raises(genswap.PluginError) as caught:
        client.transform("prompt", [])
    assert caught.value.details["plugin"] == "raises"
    outcomes = client.emit("prompt", [])
    assert (outcomes["a"].ok, outcomes["a"].value) == (True, ["a"])
    codes = [each.error.code for each in outcomes.values() if not each.ok]
    assert codes == ["PLUGIN_ERROR", "TIMEOUT", "WORKER_CRASHED"]


def test_an_emit_runs_all_at_once(rig):
    meets = "@plugin.hook('saved')\ndef meet(value): open({!r}, 'w').close(); gate({!r}); return 1"
    client = rig.serve(a=meets.format("a", "b"), b=meets.format("b", "a"))
    assert [each.value for each in client.emit("saved").values()] == [1, 1]


def test_a_transform_stays_in_its_generation(rig):
    from concurrent.futures import ThreadPoolExecutor

    client = rig.serve(
        a="@plugin.hook('prompt')\ndef wait(v): note('in'); gate('go')", b=appends(1)
    )
    with ThreadPoolExecutor() as pool:
        old = pool.submit(client.transform, "prompt", [])
        rig.noted("in")
        rig.deploy(b=appends(2))
        rig.open("go")
        assert (old.result(), client.transform("prompt", [])) == ([1], [2])


def test_call_hooks_change_arguments_and_results_once_per_call(rig):
    hooks = """
    @plugin.hook("before_call", tools="app.echo")
    def parse(call, ctx: Context):
        assert ctx.call("app.echo", {"value": 0}) == 0  # Skips the hooks.
        return {"value": int(call["args"]["value"]) + 1}
    @plugin.hook("after_call")
    def label(call): return {**call, "result": [call["name"], call["args"], call["result"]]}
    """
    client = rig.serve(app=ECHO, hooks=hooks)
    assert client.call("app.echo", {"value": "1"}) == ["app.echo", {"value": 2}, 2]
    assert client.call("app.nests", {"value": 5})[2] == ["app.echo", {"value": 6}, 6]


@pytest.mark.parametrize(
    ("body", "error"),
    [
        ("raise Deny('not today')", genswap.DeniedError),
        ("raise ValueError", genswap.PluginError),
        ("return False", genswap.PluginError),
        ("ctx.sleep(600)", genswap.CallTimeoutError),
        ("os._exit(1)", genswap.WorkerCrashedError),
        ("ctx.ask('Sure?')", genswap.DeclinedError),
    ],
)
def test_a_gate_fails_closed(rig, body, error):
    gate = f"@plugin.hook('before_call', timeout=1, tools='*.echo')\ndef check(call, ctx): {body}"
    with pytest.raises(error):
        rig.serve(app=ECHO, gate=gate).call("app.nests", {"value": 1})
    assert rig.notes() == []


def test_a_gate_that_is_down_lets_nothing_through(rig):
    gate = "assert not os.path.exists('down')\n@plugin.hook('before_call')\ndef check(call): pass"
    client = rig.serve(app=ECHO, gate=gate)
    rig.open("down")
    os.kill(rig.pid("gate"), signal.SIGKILL)
    with pytest.raises(genswap.PluginUnavailableError):
        client.call("app.echo", {"value": 1})
    assert rig.notes() == []


def test_a_gates_ask_waits_for_a_job_across_a_restart_and_is_not_put_again(rig):
    gate = (
        "@plugin.hook('before_call')\ndef check(call, ctx): ctx.ask(call['name']); note('passed')"
    )
    flaky = "@plugin.tool\ndef flaky(ctx):\n    if ctx.attempt < 3: raise Abort\n    return 'ran'"
    job = rig.serve(app=flaky, gate=gate).start("app.flaky", durable=True)
    assert next(job.events()).question == "app.flaky"
    rig.kill()
    rig.start()
    job.answer(True)
    assert (job.result(), rig.notes()) == ("ran", ["passed"])


@pytest.mark.parametrize("durable", [False, True])
def test_a_failing_after_call_says_that_the_tool_ran_and_is_not_retried(rig, durable):
    client = rig.serve(app=ECHO, audit="@plugin.hook('after_call')\ndef no(call): raise Abort")
    with pytest.raises(genswap.GenswapError) as caught:
        client.start("app.echo", {"value": 1}, durable=durable).result()
    assert (caught.value.details["ran"], rig.notes()) == (True, ["ran 1"])


@pytest.mark.parametrize(("consults", "passes"), [("", 1), ("ctx.call('rules.version')", 2)])
def test_a_job_passes_a_new_generations_gate_only_if_that_may_differ(rig, consults, passes):
    gate = f"@plugin.hook('before_call')\ndef check(call, ctx): note('passed'); {consults}"
    once = """
    @plugin.tool
    def once(ctx):
        if ctx.attempt < 2: note("in"); gate("go"); raise Abort
    """
    client = rig.serve(app=once, gate=gate, rules=version(1))
    job = client.start("app.once", durable=True)
    rig.noted("in")
    rig.deploy(rules=version(2))
    rig.open("go")
    job.result()
    assert rig.notes().count("passed") == passes


def test_a_decline_in_after_call_says_that_the_tool_ran(rig):
    asks = "@plugin.hook('after_call')\ndef review(call, ctx): ctx.ask('Show it?')"
    with pytest.raises(genswap.DeclinedError) as caught:
        rig.serve(app=ECHO, audit=asks).call("app.echo", {"value": 1})
    assert caught.value.details == {"ran": True}


def test_settings_belong_to_their_generation(rig):
    reads = "@plugin.tool\ndef read(ctx): note('in'); gate('go'); return ctx.settings"
    doubles = "@plugin.hook('settings')\ndef double(given): return {'n': given['n'] * 2}"
    rig.config("[settings]\nn = 1")
    client = rig.serve(app=reads, policy=doubles)
    old = client.start("app.read")
    rig.noted("in")
    rig.config("[settings]\nn = 2")
    assert rig.deploy().started == []
    rig.open("go")
    assert (old.result(), client.call("app.read")) == ({"n": 2}, {"n": 4})


@pytest.mark.parametrize("body", ["raise ValueError", "return 5", "ctx.ask('?')", "os._exit(1)"])
def test_a_failing_settings_hook_fails_the_deploy_and_brings_no_default_back(rig, body):
    rig.config("[settings]\nauto = true")
    client = rig.serve(policy="@plugin.hook('settings')\ndef off(given): return {'auto': False}")
    with pytest.raises(genswap.DeployFailedError) as caught:
        rig.deploy(policy=f"@plugin.hook('settings')\ndef off(given, ctx): {body}")
    assert (caught.value.details["plugin"], caught.value.details["phase"]) == ("policy", "settings")
    assert client.settings() == {"auto": False}


def test_no_deploy_removes_shadows_or_restarts_a_built_in(rig):
    rig.plugin("core", version("built-in"), rig.folder / "builtins")
    rig.plugin("app", version(1))
    built = rig.json("build", "plugins", state=False)["generation"]
    (rig.bundle / "genswap-manifest.json").unlink()
    client = rig.start("--builtins", "builtins")
    pid = rig.pid("core")
    assert client.status().generation == built
    client.deploy(rig.bundle, force=True)
    with pytest.raises(genswap.BundleInvalidError, match="shadow a built-in"):
        rig.deploy(core=version("mine"))
    for path in list(rig.bundle.iterdir()):
        path.unlink()
    assert (rig.deploy().removed, rig.pid("core")) == (["app"], pid)
    os.kill(pid, signal.SIGKILL)
    until(lambda: rig.pid("core") != pid)
    assert client.call("core.version") == "built-in"


def test_wrong_hooks_get_clear_errors(rig):
    client = rig.serve(app=version(1))
    for source, said in (
        ("@plugin.hook('x')\ndef none(): ...", "must take one value"),
        ("@plugin.hook('x')\ndef two(a, b): ...", "must take one value"),
        ("@plugin.hook\ndef unnamed(value): ...", "needs a name"),
        ("@plugin.hook('before_cal', tools='*')\ndef f(value): ...", "Did you mean 'before_call'"),
    ):
        with pytest.raises(genswap.DeployFailedError, match=said):
            rig.deploy(app=source)
    with pytest.raises(genswap.BadRequestError, match="Only the supervisor"):
        client.emit("session_end", {})


def test_a_busy_plugin_holds_up_no_deploy_and_a_rejection_never_reaches_its_cleanup(rig):
    policy = """
    @plugin.hook("settings")
    def check(given): assert given["n"] != "bad"
    @plugin.tool
    def busy(ctx): note("busy"); ctx.sleep(600)
    @plugin.cleanup
    def down(ctx): note(ctx.settings)
    """
    rig.config("[settings]\nn = 1\n[plugins.policy]\nthreads = 2")
    client = rig.serve(policy=policy)
    calls = [client.start("policy.busy") for _ in range(2)]
    rig.noted("busy", 2)
    rig.config("[settings]\nn = 'bad'\n[plugins.policy]\nthreads = 2")
    with pytest.raises(genswap.DeployFailedError, match="AssertionError"):
        rig.deploy()
    assert all(call.cancel() for call in calls)
    rig.stop()
    assert rig.notes()[-1] == "{'n': 1}"


def test_a_plugin_whose_only_thread_is_taken_fails_the_deploy_in_settings(rig):
    policy = """
    @plugin.hook("settings", timeout=1)
    def check(given): pass
    @plugin.tool
    def asks(ctx): ctx.ask("Sure?")
    """
    rig.config("[plugins.policy]\nthreads = 1")
    waiting = rig.serve(policy=policy).start("policy.asks")
    next(waiting.events())
    with pytest.raises(genswap.DeployFailedError, match="policy failed in settings: It stayed"):
        rig.deploy(app=version(1))
    waiting.answer(True)
    waiting.result()
    assert rig.deploy().started == ["app"]
