"""Damaged, deleted and replaced files: the true bytes answer, or an error says why not."""

import os
import shutil
import sqlite3
import sys

import pytest
from rig import PATIENCE, REPO, Rig, frozen, until, version

import genswap

READS = """
@plugin.tool
def data(): return open(os.path.dirname(__file__) + "/data").read(12)
@plugin.tool
def echo(value, ctx: Context, waits: bool = False):
    if waits: gate("go", ctx.sleep)
    return value
"""
SIZES = pytest.mark.parametrize("size", [0, 2**21], ids=["in the journal", "in blobs"])


def overwrite(folder, old, new):
    """As a bad disk would, in whichever stored file has these bytes."""
    paths = [it for it in (folder / "journal.sqlite", *folder.glob("blobs/*")) if it.is_file()]
    hit = [path for path in paths if old in path.read_bytes()]
    assert hit
    for path in hit:
        path.write_bytes(path.read_bytes().replace(old, new))


def spoil_table(rig, table):
    db = sqlite3.connect(rig.state / "journal.sqlite")
    (page,) = db.execute("SELECT rootpage FROM sqlite_master WHERE name = ?", (table,)).fetchone()
    db.close()
    with open(rig.state / "journal.sqlite", "r+b") as file:
        file.seek((page - 1) * 4096)
        file.write(b"\xff" * 4096)


def serve_data(rig, size):
    rig.file("data", "the-true-one" + "." * size)
    return rig.serve(app=version(1, READS)).status().generation


def fails_to_start(rig, **options):
    assert rig.launch(**options).wait(PATIENCE) == 1
    assert "Traceback" not in rig.stderr()
    return rig.stderr().rpartition("STORAGE_FAILED: ")[2]


@SIZES
def test_a_damaged_file_is_mended_from_its_source(rig, size):
    generation = serve_data(rig, size)
    rig.stop()
    overwrite(rig.state, b"the-true-one", b"a-wrong-one!")
    client = rig.start()
    assert (client.call("app.data"), client.status().generation) == ("the-true-one", generation)
    rig.stop()
    shutil.rmtree(rig.bundle)
    assert rig.start(bundle=False).call("app.data") == "the-true-one"


@SIZES
def test_with_no_source_the_start_fails_and_no_older_generation_stands_in(rig, size):
    rig.serve(app=version(0))
    rig.file("data", "the-true-one" + "." * size)
    rig.deploy(app=version(1, READS))
    rig.stop()
    overwrite(rig.state, b"the-true-one", b"a-wrong-one!")
    (rig.bundle / "data").rename(rig.folder / "data")
    assert "data is damaged" in fails_to_start(rig, bundle=False)
    (rig.folder / "data").rename(rig.bundle / "data")
    assert rig.start().call("app.data") == "the-true-one"


@SIZES
def test_a_rollback_to_a_damaged_generation_fails_until_it_is_deployed_again(rig, size):
    generation = serve_data(rig, size)
    good = shutil.copytree(rig.bundle, rig.folder / "good")
    rig.file("data", "a-later-file")
    rig.deploy()
    rig.stop()
    overwrite(rig.state, b"the-true-one", b"a-wrong-one!")
    client = rig.start()
    (finding,) = rig.findings()
    assert generation in finding["message"]
    with pytest.raises(genswap.StorageFailedError, match="data is damaged"):
        client.rollback()
    assert client.call("app.data") == "a-later-file"
    client.deploy(good)
    shutil.rmtree(good)
    rig.deploy()
    assert rig.problems() == set()
    client.rollback()
    assert client.call("app.data") == "the-true-one"


def test_a_deploy_of_the_live_content_mends_what_doctor_has_found(rig):
    serve_data(rig, 2**21)
    until(lambda: (rig.state / "generations/.spare/data").exists())
    shutil.rmtree(rig.state / "blobs")
    assert rig.problems() == {"files"}
    assert not rig.deploy().changed
    assert rig.problems() == set()


def test_a_damaged_list_of_files_is_not_taken_for_the_generation(rig):
    rig.file("renamed.txt", "")
    serve_data(rig, 0)
    rig.stop()
    overwrite(rig.state, b"renamed.txt", b"RENAMED.txt")
    rig.bundle.rename(rig.folder / "away")
    assert "list of the files" in fails_to_start(rig, bundle=False)
    (rig.folder / "away").rename(rig.bundle)
    assert rig.start().call("app.data") == "the-true-one"
    assert rig.problems() == set()


def test_the_spare_folder_is_checked_and_doctor_sees_a_change_in_the_running_copy(rig):
    generation = serve_data(rig, 0)
    spare = rig.state / "generations/.spare/data"
    until(lambda: spare.exists() and spare.read_text())
    (running,) = rig.state.glob(f"generations/{generation}.*/data")
    for path in (spare, running):
        path.write_text("a-wrong-one!!")
    assert rig.problems() == {"files"}
    rig.deploy(app=version(2, READS))
    assert (rig.client.call("app.data"), rig.problems()) == ("the-true-one", set())


def test_a_damaged_job_fails_alone(rig):
    client = rig.serve(app=READS)
    ended = [client.start("app.echo", {"value": it}, durable=True) for it in ("result-a", "other")]
    assert [job.result() for job in ended] == ["result-a", "other"]
    unfinished = [
        client.start("app.echo", {"value": it, "waits": True}, durable=True)
        for it in ("argument-a", "other")
    ]
    rig.stop()
    overwrite(rig.state, b"result-a", b"result-b")
    overwrite(rig.state, b"argument-a", b"argument-b")
    rig.open("go")
    rig.start()
    for damaged, whole in (ended, unfinished):
        with pytest.raises(genswap.StorageFailedError, match="is damaged"):
            client.job(damaged.id).result()
        assert client.job(whole.id).result() == "other"
    (finding,) = rig.findings()
    assert ended[0].id in finding["message"]


def test_a_result_that_is_lost_is_not_taken_for_none(rig):
    client = rig.serve(app=READS)
    jobs = [client.start("app.echo", {"value": it}, durable=True) for it in (42, None)]
    assert [job.result() for job in jobs] == [42, None]
    rig.stop()
    overwrite(rig.state, f"{jobs[0].id}result".encode(), f"{jobs[0].id}resulu".encode())
    rig.start()
    with pytest.raises(genswap.StorageFailedError, match="is damaged"):
        client.job(jobs[0].id).result()
    assert client.job(jobs[1].id).result() is None


def test_a_damaged_page_under_one_queued_job_holds_up_no_other(rig):
    rig.config("[plugins.app]\nthreads = 1")
    client = rig.serve(app=READS)
    values = [letter * 10**6 for letter in "ABCDEFGHIJKLMNOP"]
    jobs = [client.start("app.echo", {"value": it, "waits": True}, durable=True) for it in values]
    rig.stop()
    with open(rig.state / "journal.sqlite", "r+b") as file:
        file.seek(file.read().index(b"M" * 4092) // 4096 * 4096)
        file.write(b"\xff" * 4096)
    rig.open("go")
    rig.start()
    with pytest.raises(genswap.StorageFailedError, match="is damaged"):
        client.job(jobs.pop(12).id).result()
    assert [client.job(job.id).result()[0] for job in jobs] == [*"ABCDEFGHIJKLNOP"]


@pytest.mark.parametrize("table", ["job_notes", "jobs", "deploys", "generations", "blobs"])
def test_a_damaged_page_of_the_journal_is_named_by_the_start_or_by_doctor(rig, table):
    client = rig.serve(app=READS)
    for number in range(60):
        client.start("app.echo", {"value": f"{number:500}"}, durable=True).result()
    rig.stop()
    spoil_table(rig, table)
    rig.launch()
    until(lambda: rig.process.poll() is not None or rig.log("generation_live")[1:])
    if rig.process.poll() is None:
        said = " ".join(f"{each['message']} {each['remedy']}" for each in rig.findings())
    else:
        said = rig.stderr()
        assert rig.process.returncode == 1 and "Traceback" not in said
    assert "journal.sqlite is damaged" in said and "backup" in said


def test_a_job_ends_even_if_its_error_cannot_be_stored_on_the_damaged_page(rig):
    job = rig.serve(app=READS).start("app.echo", {"value": 1, "waits": True}, durable=True)
    rig.stop()
    spoil_table(rig, "job_notes")
    rig.start()
    with pytest.raises(genswap.StorageFailedError, match="is damaged"):
        rig.client.job(job.id).result(PATIENCE)
    assert job.info().error["code"] == "STORAGE_FAILED"


def test_doctor_names_a_job_whose_state_is_damaged(rig):
    job = rig.serve(app=version(1)).start("app.version", durable=True)
    assert job.result() == 1
    rig.stop()
    overwrite(rig.state, b"completedreturned", b"completeereturned")
    rig.start()
    (finding,) = rig.findings()
    assert job.id in finding["message"]


@pytest.mark.parametrize("mishap", ["a changed log", "no log", "an empty journal"])
def test_a_journal_that_has_lost_its_latest_writes_does_not_serve_old_code(rig, mishap):
    rig.serve(app=version(1))
    rig.stop()
    rig.start(bundle=False)
    rig.deploy(app=version(2) + "# the-true-one")
    journal, log = rig.state / "journal.sqlite", rig.state / "journal.sqlite-wal"
    if mishap == "an empty journal":
        rig.stop()
        journal.write_bytes(b"")
    elif mishap == "no log":
        rig.kill()
        log.unlink()
    else:
        rig.kill()
        log.write_bytes(log.read_bytes().replace(b"the-true-one", b"a-wrong-one!"))
    for _ in range(2):
        said = fails_to_start(rig, bundle=False)
        assert "has lost writes" in said and "journal.sqlite-tally" in said
    (rig.state / "journal.sqlite-tally").unlink()
    rig.start()
    rig.deploy()
    assert rig.client.call("app.version") == 2


def test_a_journal_may_be_put_back_from_a_backup_or_moved_away(rig):
    rig.serve(app=version(1))
    rig.stop()
    backup = shutil.copy(rig.state / "journal.sqlite", rig.folder)
    rig.start()
    rig.deploy(app=version(2))
    rig.stop()
    shutil.copy(backup, rig.state)
    assert rig.start(bundle=False).call("app.version") == 1
    rig.stop()
    (rig.state / "journal.sqlite").unlink()
    assert rig.start().call("app.version") == 2


def test_a_damaged_endpoint_file_is_written_again(rig):
    rig.serve(app=version(1))
    rig.stop()
    (rig.state / "endpoint").write_bytes(b"\xff\xfe")
    rig.launch()
    rig.logged("generation_live", 2)
    assert rig.client.call("app.version") == 1


@pytest.mark.parametrize("victim", ["", "journal.sqlite", "journal.sqlite-wal"])
def test_no_job_is_acknowledged_once_the_journal_is_deleted(rig, victim):
    client = rig.serve(app=version(1))
    with frozen(rig.process.pid):  # Or it might write there during the deletion.
        os.unlink(rig.state / victim) if victim else shutil.rmtree(rig.state)
    with pytest.raises((genswap.StorageFailedError, genswap.SupervisorUnavailableError)):
        client.start("app.version", durable=True)
    assert rig.process.wait(PATIENCE) == 1
    assert "deleted" in rig.logged("state_lost")["error"]


@pytest.mark.parametrize("name", ["state", "long" * 30], ids=["short path", "long path"])
def test_a_supervisor_leaves_alone_the_one_that_has_taken_its_path(rig, name):
    second = Rig(rig.folder)
    for each in (rig, second):
        each.state = rig.folder / name
        each.client = genswap.Client(each.state)
    rig.serve(app=version(1))
    try:
        with frozen(rig.process.pid):
            shutil.rmtree(rig.state)
            second.serve(app=version(2))
        rig.process.terminate()
        rig.process.wait(PATIENCE)
        second.deploy(app=version(3))
        assert second.json("call", "app.version") == 3
    finally:
        second.close()


def test_after_an_upgrade_on_disk_no_worker_runs_the_new_version(rig):
    installed = rig.folder / "site/genswap"
    shutil.copytree(REPO / "genswap", installed)
    env = {"PYTHONPATH": str(installed.parent)}
    rig.plugin("app", version(1))
    client = rig.start(env=env, program=[sys.executable, "-P", "-m", "genswap"])

    runner = installed / "worker/runner.py"
    runner.write_text(runner.read_text())  # The same version, installed again, is no upgrade.
    rig.config('[plugins.app]\nenv = { A = "1" }')
    rig.deploy()
    assert rig.problems() == set()

    runner.write_text(runner.read_text() + "\nNEWER = True\n")
    assert rig.problems() == {"version"}
    rig.config('[plugins.app]\nenv = { A = "2" }')
    with pytest.raises(genswap.DeployFailedError, match="Restart the supervisor") as caught:
        rig.deploy(app=version(2))
    assert (caught.value.details["phase"], client.call("app.version")) == ("start", 1)
