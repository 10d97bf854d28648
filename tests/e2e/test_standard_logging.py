"""A record of standard `logging` keeps its level, its logger's name and its plugin."""

import pytest
from rig import until

from genswap import WorkerCrashedError

TALKS = """
log = logging.getLogger("shop")
@plugin.tool
def talk():
    log.debug("looked")
    log.info("sold %d", 3)
    log.warning("low\\nstock \\x1b[2J")
    try: 1 / 0
    except ZeroDivisionError: log.exception("broke")
    print("done")
"""


def said(rig, configure):
    rig.serve(app=f"import logging\n{configure}{TALKS}").call("app.talk")
    until(lambda: any(each["text"] == "done" for each in rig.log("output")))
    return [each for each in rig.json("logs", "--plugin", "app") if each["event"] == "plugin_log"]


@pytest.mark.parametrize("configure", ["", "logging.basicConfig(level=logging.INFO)"])
def test_each_record_has_its_own_level(rig, configure):
    records = said(rig, configure)
    expected = [("info", "sold 3"), ("warning", "low\nstock \x1b[2J"), ("error", "broke")]
    assert [(each["level"], each["message"]) for each in records] == expected[not configure :]
    assert {(each["plugin"], each["logger"]) for each in records} == {("app", "shop")}
    assert "ZeroDivisionError" in records[-1]["fields"]["traceback"]
    assert [each["text"] for each in rig.log("output")] == ["done"]
    assert "\x1b" not in rig.cli("logs").stdout


def test_a_format_of_the_plugins_own_is_kept(rig):
    configure = (
        "logging.basicConfig(level=10, stream=sys.stdout, format='%(funcName)s %(message)s')"
    )
    first = said(rig, configure)[0]
    assert (first["level"], first["message"]) == ("debug", "talk looked")


def test_a_handler_that_hides_secrets_has_its_say(rig):
    configure = """
class Hiding(logging.StreamHandler):
    def format(self, record): return super().format(record).replace("stock", "***")
logging.root.addHandler(Hiding())
"""
    assert said(rig, configure)[0]["message"].startswith("low\n***")


@pytest.mark.parametrize(
    "configure",
    [
        "logging.basicConfig(filename='shop.log')",
        "os.dup2(os.open('shop.log', os.O_WRONLY | os.O_CREAT), 2)\nlogging.basicConfig()",
    ],
)
def test_records_that_go_to_a_file_are_as_in_a_script(rig, configure):
    assert said(rig, configure) == []
    assert (rig.folder / "shop.log").read_text().startswith("WARNING:shop:low\nstock")


def test_no_record_is_lost_to_a_fork_its_length_a_half_line_or_a_crash(rig):
    source = """
    import logging
    @plugin.tool
    def crash():
        if (pid := os.fork()) == 0:
            logging.error("forked")
            os._exit(0)
        os.waitpid(pid, 0)
        logging.warning("é" * 30_000)
        print("half", end="")
        logging.critical("last words")
        os._exit(3)
    """
    with pytest.raises(WorkerCrashedError):
        rig.serve(app=source).call("app.crash")
    assert rig.logged("worker_crashed")["output"].endswith("half\nlast words")
    records = [(each["level"], each["message"]) for each in rig.log("plugin_log")]
    assert records == [("error", "forked"), ("warning", "é" * 30_000), ("critical", "last words")]
