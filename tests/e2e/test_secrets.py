"""A value of the overlay or the env file is never stored or shown, even if a plugin slips."""

import pytest
from rig import until

from genswap import DeployFailedError, GenswapError, ToolError

OVERLAY = '''
[plugins.app]
config.db.passwords = ["SECRET-in\\\\config"]
config.pin = 7391055528
env.PEM = """SECRET-first-line
SECRET-second-line"""
'''
APP = """
import logging, urllib.parse
from genswap import ToolError
def values(ctx): return f"{ctx.config} {os.environ['KEY']} {os.environ['PEM']}"
@plugin.setup
def slip(ctx: Context):
    print(values(ctx))
    print(urllib.parse.urlencode({"key": os.environ["KEY"]}))
    logging.getLogger(os.environ["KEY"]).error(values(ctx))
    ctx.log.info(values(ctx), pin=ctx.config["pin"], **{os.environ["KEY"]: values(ctx)})
@plugin.cleanup
def close(ctx: Context): raise ValueError(values(ctx))
@plugin.hook("before_call")
def passes(call): pass
@plugin.tool
def count(ctx: Context): return values(ctx).count("SEC" + "RET")
@plugin.tool(retries=1)
def fail(how: str, ctx: Context):
    if how == "crash":
        print(values(ctx))
        os._exit(1)
    raise {"bug": ValueError, "abort": Abort, "expected": ToolError}[how](values(ctx))
"""


@pytest.mark.parametrize("place", ["beside the bundle", "in the bundle"])
def test_no_file_log_receipt_or_status_has_one(rig, place):
    folder = rig.bundle if place == "in the bundle" else rig.folder
    overlay = rig.file("prod.toml", OVERLAY, folder)
    env_file = rig.file(".env", "KEY=SECRET+of/the=file", folder)
    rig.plugin("app", APP)
    client = rig.start("--overlay", overlay, "--env-file", env_file)
    assert client.call("app.count") == 4
    seen = []
    for how in ("bug", "abort", "expected", "crash"):
        with pytest.raises(GenswapError) as caught:
            client.start("app.fail", {"how": how}, durable=True).result()
        seen += [caught.value.message, caught.value.details]
    env_file.write_text("KEY=SECRET-that-is-new")
    receipt = rig.deploy()
    assert receipt.started == ["app"] and not receipt.changed and not receipt.warnings
    with pytest.raises(DeployFailedError, match=r"\[hidden: KEY\]") as caught:
        rig.deploy(app="int(os.environ['KEY'])")
    seen += [receipt, caught.value.details, client.status(), client.jobs(), rig.findings()]
    until(lambda: rig.log("cleanup_failed"))
    stored = [path.read_bytes() for path in rig.state.rglob("*") if path.is_file()]
    rig.stop()
    assert "[hidden: passwords]" in rig.stderr() and "[hidden: PEM]" in rig.stderr()
    for secret in ("SECRET", "7391055528"):
        assert secret not in f"{seen} {rig.stderr()}"
        assert len(stored) > 5 and not any(secret.encode() in each for each in stored)


def test_what_a_tool_gives_on_purpose_is_left_alone(rig):
    rig.file(".env", "REGION=eu-central-1", rig.folder)
    rig.plugin(
        "app",
        """
        from genswap import ToolError
        @plugin.tool
        def region(): return os.environ["REGION"]
        @plugin.tool
        def refuse(): raise ToolError("Not here", data={"try": region()})
        """,
    )
    client = rig.start("--env-file", ".env")
    with pytest.raises(ToolError) as caught:
        client.call("app.refuse")
    assert caught.value.data["try"] == client.call("app.region") == "eu-central-1"
