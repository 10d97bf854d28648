"""A bundle with so many files that its list is stored as a difference, and its spare is wired."""

import contextlib
import mmap
import os
import shutil
import sqlite3

import pytest
from rig import PATIENCE, until, version

import genswap

READS = """
@plugin.tool
def files():
    import pathlib
    root = pathlib.Path(__file__).parent
    paths = (it for it in root.rglob("*") if it.is_file() and it.suffix != ".py")
    return {str(it.relative_to(root)): it.read_text() for it in paths}
@plugin.tool
def spoil(ctx: Context):
    root = os.path.dirname(__file__)
    os.link(f"{root}/d1/1", f"{ctx.data_dir}/linked")
    for path in (f"{ctx.data_dir}/linked", f"{root}/d2/2", f"{root}/d3/made"):
        with open(path, "w") as file: file.write("spoiled")
"""


def serve(rig):
    for number in range(300):
        rig.file(f"d{number % 10}/{number}", f"file {number}")
    return rig.serve(app=version(0, READS))


def source(rig):
    paths = (it for it in rig.bundle.rglob("*") if it.is_file() and it.suffix != ".py")
    return {str(it.relative_to(rig.bundle)): it.read_text() for it in paths}


def query(rig, sql):
    with contextlib.closing(sqlite3.connect(rig.state / "journal.sqlite")) as db:
        return db.execute(sql).fetchall()


def spoil_the_list(rig):
    with contextlib.closing(sqlite3.connect(rig.state / "journal.sqlite")) as db, db:
        ((digest, data),) = db.execute("SELECT * FROM blobs WHERE length(data) > 10000")
        wrong = data.replace(b"d7/77", b"d7/7!")
        db.execute("UPDATE blobs SET data = ? WHERE digest = ?", (wrong, digest))


def wait_for_spare(rig):
    spare = rig.state / "generations/.spare"
    until(spare.exists)
    rig.problems()  # Its look at the files waits until the store has finished the spare.
    return spare


def test_each_kept_generation_comes_back_after_a_restart_and_the_journal_stays_small(rig):
    client, history = serve(rig), []
    for number in range(40):
        rig.file(f"d{number % 10}/{number}", f"edit {number}")
        rig.file(f"new/{number}", "")
        (rig.bundle / f"d{number % 10}/{number + 100}").unlink()
        history.append((rig.deploy().generation, source(rig)))
    until(lambda: query(rig, "SELECT count(*) FROM generations") == [(10,)])
    assert query(rig, "SELECT max(length(contents)) < 2000 FROM generations") == [(1,)]
    until(lambda: len(query(rig, "SELECT digest FROM blobs WHERE length(data) > 10000")) <= 3)
    rig.kill()
    shutil.rmtree(rig.bundle)
    rig.start(bundle=False)
    for generation, files in reversed(history[-10:]):
        client.rollback(generation)
        assert client.call("app.files") == files
    assert "files" not in rig.problems()


def test_a_damaged_list_is_not_taken_for_the_generation(rig):
    serve(rig)
    rig.deploy(app=version(1, READS))
    rig.stop()
    spoil_the_list(rig)
    rig.bundle.rename(rig.folder / "away")
    assert rig.launch(bundle=False).wait(PATIENCE) == 1
    assert "list of the files" in rig.stderr()
    (rig.folder / "away").rename(rig.bundle)
    assert rig.start().call("app.files") == source(rig)
    with pytest.raises(genswap.StorageFailedError, match="list of the files"):
        rig.client.rollback()


@pytest.mark.parametrize("edits", [False, True])
def test_any_deploy_mends_a_list_that_doctor_has_found_damaged(rig, edits):
    serve(rig)
    spoil_the_list(rig)
    assert rig.problems() == {"files"}
    rig.deploy(app=version(int(edits), READS))
    assert rig.problems() == set()
    rig.stop()
    files = source(rig)
    shutil.rmtree(rig.bundle)
    assert rig.start(bundle=False).call("app.files") == files


def write_by_mapping(spare):
    with open(spare / "d1/1", "r+b") as file:
        mapping = mmap.mmap(file.fileno(), 0)
    mapping[:1] = b"?"
    return mapping  # It stays open through the deploy.


def replace_folder(spare, name):
    (spare / name).rename(aside := spare.parent / "aside")
    shutil.copytree(aside, spare / name)
    next((spare / name).rglob("1")).write_text("wrong")


def flood(spare):
    for number in range(9000):
        os.utime(spare / f"d0/{number % 2 * 10}")
        os.utime(spare / f"d2/{number % 2 * 10 + 2}")
    (spare / "d1/1").write_text("wrong")


MISHAPS = {
    "a write": lambda spare: (spare / "d1/1").write_text("wrong"),
    "a deletion": lambda spare: (spare / "d1/1").unlink(),
    "a rename": lambda spare: (spare / "d1/1").replace(spare / "d2/2"),
    "a mapping": write_by_mapping,
    "a deleted folder": lambda spare: shutil.rmtree(spare / "d1"),
    "a replaced folder": lambda spare: replace_folder(spare, "d1"),
    "a replaced spare": lambda spare: replace_folder(spare.parent, ".spare"),
    "a deleted spare": shutil.rmtree,
    "more events than are kept": flood,
}


@pytest.mark.parametrize("mishap", MISHAPS)
def test_no_change_to_the_spare_folder_is_served(rig, mishap):
    client = serve(rig)
    held = MISHAPS[mishap](wait_for_spare(rig))
    rig.deploy(app=version(1, READS))
    assert client.call("app.files") == source(rig)
    del held


def test_no_folder_is_written_from_nothing_for_each_swap_while_old_calls_run(rig):
    waits = READS + "@plugin.tool\ndef wait(name: str, ctx: Context): note(name); gate(name)\n"
    client, folders = serve(rig), set()
    rig.deploy(app=version(1, waits))
    for number in range(2, 10):
        call = client.start("app.wait", {"name": f"go{number}"})
        rig.noted(f"go{number}")
        old = rig.deploy(app=version(number, waits)).previous
        until(lambda: list(rig.state.glob("generations/.*")))
        rig.open(f"go{number}")
        call.result()
        until(lambda old=old: not list(rig.state.glob(f"generations/{old}.*")))
        assert client.call("app.files") == source(rig)
        (live,) = rig.state.glob(f"generations/{client.status().generation}.*")
        folders.add((live / "d1/1").stat().st_mtime_ns)
    assert len(folders) <= 5


def test_what_a_plugin_wrote_is_gone_when_its_folder_is_used_again(rig):
    client = serve(rig)
    wait_for_spare(rig)
    client.call("app.spoil")
    for number in (1, 2, 3):
        rig.deploy(app=version(number, READS))
        assert client.call("app.files") == source(rig)
        wait_for_spare(rig)
    until(lambda: "d1/1, d2/2, d3/made" in str(rig.log("deploy_warning")))


def test_deploys_with_no_pause_between_them_each_get_a_clean_folder(rig):
    client = serve(rig)
    files = source(rig)
    for number in range(1, 13):
        rig.deploy(app=version(number, READS))
        assert client.call("app.files") == files
        (rig.state / "data/app/linked").unlink(missing_ok=True)
        client.call("app.spoil")
