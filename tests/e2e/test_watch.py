"""`run --watch`."""

import os
import shutil
import time

from load import Load
from rig import PRELUDE, until, update_config_map, version

WRITES = """
@plugin.tool
def write(ctx: Context):
    ctx.write_atomic("output", "x")
    open(os.path.dirname(__file__) + "/output", "w").close()
"""


def test_a_storm_of_saves_becomes_a_few_swaps_and_ends_on_the_last(rig):
    rig.state = rig.bundle / "state"
    rig.client = type(rig.client)(rig.state)
    rig.plugin("app", version(0, WRITES))
    client = rig.start("--watch")
    os.utime(rig.bundle / "app.py")
    (rig.bundle / "app.py").read_text()
    rig.file(".app.py.swp", "")
    client.call("app.write")
    with Load(rig.state, "app.version", callers=1) as load:
        for number in range(1, 201):
            rig.plugin("app", version(number))
        until(lambda: client.call("app.version") == 200)
    assert load.failures == []
    assert 2 <= len(client.history()) < 30
    swap = rig.logged("generation_live", 2)
    assert swap["files"] == ["app.py"] and swap["swap_ms"] > 0


def test_a_folder_that_is_deleted_and_written_slowly_is_still_watched(rig):
    rig.plugin("app", version(1))
    client = rig.start("--watch")
    shutil.rmtree(rig.bundle)
    rig.file("app.py", "")
    until(lambda: any("no longer has" in each["error"] for each in rig.log("deploy_failed")))
    assert client.call("app.version") == 1
    for number in (2, 3):
        rig.plugin("app", version(number))
        until(lambda number=number: client.call("app.version") == number)


def test_a_link_that_is_pointed_elsewhere_is_followed(rig):
    for number in (1, 2):
        rig.plugin("app", version(number), rig.folder / f"release-{number}")
    rig.bundle.rmdir()
    rig.bundle.symlink_to("release-1")
    client = rig.start("--watch")
    (rig.folder / "next").symlink_to("release-2")
    (rig.folder / "next").replace(rig.bundle)
    until(lambda: client.call("app.version") == 2)


def test_an_edit_that_hangs_gives_way_to_the_one_that_mends_it(rig):
    rig.config("start_timeout = 600")
    rig.plugin("app", version(1))
    client = rig.start("--watch")
    rig.plugin("app", "note('hanging'); time.sleep(600)")
    rig.noted("hanging")
    rig.plugin("app", version(2))
    until(lambda: client.call("app.version") == 2)


def test_output_in_a_bundle_that_is_the_working_directory_sets_off_no_swap(rig):
    logs = "@plugin.setup\n@plugin.tool\ndef log(): print('x', file=open('app.log', 'a'))"
    rig.bundle = rig.folder
    rig.config('exclude = ["stderr"]')
    rig.plugin("app", version(0, logs))
    client = rig.start("--watch")
    for number in range(1, 4):
        for _ in range(50):
            client.call("app.log")
        # In one step: a save that is seen twice is deployed twice, with the log as it is by then.
        rig.plugin(".draft", version(number, logs))
        (rig.bundle / ".draft.py").replace(rig.bundle / "app.py")
        until(lambda number=number: client.call("app.version") == number)
    unasked = [each for each in rig.log("generation_live") if each["files"] == ["app.log"]]
    assert unasked == []


def test_each_update_of_a_config_map_is_served_and_so_is_an_edit_behind_a_hidden_link(rig):
    update_config_map(rig.bundle, {"app.py": PRELUDE + version(0)})
    client = rig.start("--watch")
    for number in (1, 2, 3):
        update_config_map(rig.bundle, {"app.py": PRELUDE + version(number)})
        until(lambda number=number: client.call("app.version") == number)
    rig.plugin("..data/app", version(4))
    until(lambda: client.call("app.version") == 4)


def test_an_ignored_file_sets_off_no_deploy_but_is_part_of_the_next(rig):
    rig.plugin("app", version(0))
    rig.start("--watch", "--ignore", "cache/", "--ignore", "plugins/*.bak")
    for number in (1, 2):
        rig.file("cache/deep/state.json", str(number))
        rig.file("app.bak", str(number))
        time.sleep(0.1)  # Nothing shows that a deploy has not happened, so the watch gets time.
        rig.file(".draft", PRELUDE + version(number)).replace(rig.bundle / "app.py")
        swap = rig.logged("generation_live", number + 1)
        assert sorted(swap["files"]) == ["app.bak", "app.py", "cache/deep/state.json"]
