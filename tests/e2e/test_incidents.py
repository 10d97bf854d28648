"""Five incidents from hosts that load plugins into their own process. None can happen here."""

import subprocess
import sys

import pytest
from rig import REPO, version

import genswap

TURNS_OFF = """
@plugin.hook("settings")
def off(settings): return {**settings, "auto": False}
"""


def test_a_reload_with_a_throwing_cleanup_loses_no_built_in_and_no_setting(rig):
    rig.plugin("defaults", version("built-in", TURNS_OFF), rig.folder / "builtins")
    rig.config("[settings]\nauto = true")
    rig.plugin("app", version(1, "@plugin.cleanup\ndef down(): raise RuntimeError('half way')"))
    client = rig.start("--builtins", "builtins")
    rig.deploy(app=version(2))
    rig.logged("cleanup_failed")
    assert client.settings() == {"auto": False}
    assert (client.call("defaults.version"), client.call("app.version")) == ("built-in", 2)


def test_a_host_on_the_previous_bundle_is_told_why_instead_of_timing_out(rig):
    rig.plugin("app", version(1))
    rig.cli("build", "plugins", state=False)
    old = genswap.read_generation(rig.bundle)
    rig.start()
    rig.plugin("app", version(2))
    rig.cli("build", "plugins", state=False)
    new = genswap.read_generation(rig.bundle)
    with pytest.raises(genswap.PluginBundleStaleError, match="deploy it") as caught:
        genswap.Client(rig.state, generation=new).call("app.version")
    assert caught.value.details == {"loaded": new, "deployed": old}

    hook = [sys.executable, REPO / "examples" / "deploy_hook.py", rig.state, rig.bundle]
    assert new in subprocess.check_output(hook, text=True)
    assert genswap.Client(rig.state, generation=new).call("app.version") == 2
    with pytest.raises(genswap.PluginBundleStaleError, match="Restart the host"):
        genswap.Client(rig.state, generation=old).call("app.version")


def test_silence_and_an_upstream_abort_are_retried_and_not_taken_for_a_cancel(rig):
    model = """
    @plugin.tool(stall_timeout=0.3)
    async def complete(ctx: AsyncContext):
        if ctx.attempt == 1: await asyncio.sleep(16 * 60)
        if ctx.attempt == 2: raise asyncio.CancelledError
        return "answer"
    """
    call = rig.serve(model=model).start("model.complete")
    assert [event.reason for event in call.events()] == ["stall", "abort", "returned"]
    assert call.result() == "answer"


def test_a_declined_call_does_not_come_back_after_a_restart(rig):
    tool = "@plugin.tool\ndef remove(ctx): note('asked'); ctx.ask('Sure?'); note('removed')"
    job = rig.serve(shell=version(1, tool)).start("shell.remove", durable=True)
    next(job.events())
    job.answer(False)
    rig.kill()
    client = rig.start()
    client.start("shell.version", durable=True).result()
    assert (job.info().state, job.info().reason, rig.notes()) == ("declined", "user", ["asked"])


def test_a_plugin_that_is_cut_off_at_exit_is_named_and_leaves_no_half_file(rig):
    store = """
    @plugin.hook("session_end")
    def flush(ended, ctx: Context):
        note(0 < ctx.remaining <= 1.5)
        while True:
            ctx.write_atomic("transcript", "x" * 1_000_000)
    """
    rig.serve(store=store).open_session()
    rig.stop()
    (warning,) = rig.log("drain_budget_exceeded")
    assert (warning["plugin"], rig.notes()) == ("store", ["True"])
    assert "session_end" in warning["cut"][0] and "in flush" in warning["stack"]
    assert (rig.state / "data/store/transcript").stat().st_size == 1_000_000


def test_the_agent_example_meets_all_five(rig):
    shown = subprocess.check_output([sys.executable, REPO / "examples/agent/host.py"], text=True)
    for expected in (
        "{'compaction': {'auto': False}}",
        "PLUGIN_BUNDLE_STALE",
        "After stall and abort, and a redeploy in mid-turn",
        "the tokens are ['model 1', ' answers ', 'hello']",
        "new code: ['model 2', ' answers ', 'thanks']",
        "still declined",
        "named model for its cleanup",
    ):
        assert expected in shown
    assert [line.strip() for line in shown.partition("is whole:\n")[2].splitlines()] == [
        "user: hello",
        "agent: model 1 answers hello, and model 1 agrees",
        "user: thanks",
        "agent: model 2 answers thanks, and model 2 agrees",
    ]
