"""A library that has changed under a worker is noticed, though the bundle is the same."""

import os
import py_compile
import subprocess
import sys

import pytest
from rig import PRELUDE, until, version

USES = {
    "preloaded": "import shelf.inner\n"
    + PRELUDE
    + "@plugin.tool\ndef word(): return shelf.inner.WORD",
    "at import": PRELUDE + "import shelf.inner\n@plugin.tool\ndef word(): return shelf.inner.WORD",
    "in a call": PRELUDE + "@plugin.tool\ndef word(): import shelf.inner; return shelf.inner.WORD",
}


def write_shelf(rig, folder, word):
    if not (folder / "shelf").exists():
        rig.file("shelf/__init__.py", "", folder)
    return rig.file("shelf/inner.py", f"WORD = {word!r}\n", folder)


@pytest.mark.parametrize("when", USES)
@pytest.mark.parametrize("where", ["PYTHONPATH", "python"])
def test_the_same_bundle_gives_that_plugin_a_fresh_worker_once(rig, where, when):
    folder, env = rig.folder / "libs", {"PYTHONPATH": str(rig.folder / "libs")}
    if where == "python":
        venv = rig.folder / "venv"
        subprocess.run([sys.executable, "-m", "venv", "--without-pip", venv], check=True)
        folder, env = next(venv.glob("lib/*/site-packages")), {}
        rig.config('[plugins.app]\npython = "../venv"')
    write_shelf(rig, folder, "old")
    rig.file("app.py", USES[when])
    rig.plugin("other", version(1))
    client = rig.start(env=env)
    assert (client.call("app.word"), rig.deploy().started) == ("old", [])

    write_shelf(rig, folder, "new")
    (finding,) = rig.findings()
    assert "inner.py" in finding["message"] and "genswap deploy" in finding["remedy"]
    assert client.deploy(rig.bundle, dry_run=True).started == ["app"]
    receipt = rig.deploy()
    assert (receipt.changed, receipt.started, receipt.kept) == (False, ["app"], ["other"])
    assert (client.call("app.word"), rig.problems()) == ("new", set())
    pid = rig.pid("app")
    assert (rig.deploy().started, rig.pid("app")) == ([], pid)


@pytest.fixture
def client(rig):
    write_shelf(rig, rig.folder / "libs", "old")
    rig.file("app.py", USES["preloaded"])
    rig.plugin("other", version(1))
    return rig.start(env={"PYTHONPATH": str(rig.folder / "libs")})


def test_an_edit_of_another_plugin_and_a_rollback_notice_it_too(rig, client):
    write_shelf(rig, rig.folder / "libs", "two")
    assert rig.deploy(other=version(2)).started == ["app", "other"]
    assert client.call("app.word") == "two"
    write_shelf(rig, rig.folder / "libs", "three")
    client.rollback()
    assert client.call("app.word") == "three"


@pytest.mark.parametrize("edit", [None, version(2)], ids=["the same plugin", "an edited one"])
@pytest.mark.parametrize("later_ns", [0, 1], ids=["the same time", "the same second"])
def test_bytecode_is_not_trusted_after_an_edit_of_the_same_size(rig, later_ns, edit):
    inner, second = write_shelf(rig, rig.folder / "libs", "old"), 10**18
    os.utime(inner, ns=(second, second))
    cached = py_compile.compile(inner, invalidation_mode=py_compile.PycInvalidationMode.TIMESTAMP)
    os.utime(cached, ns=(second, second))
    # Only a library that no process has loaded yet is left to the look at its bytecode.
    source = USES["in a call" if later_ns else "preloaded"]
    rig.file("app.py", source)
    client = rig.start(env={"PYTHONPATH": str(rig.folder / "libs")})
    write_shelf(rig, rig.folder / "libs", "new")
    os.utime(inner, ns=(second, second + later_ns))
    rig.file("app.py", f"{source}\n{edit}" if edit else source)
    rig.deploy()
    assert client.call("app.word") == "new"


def test_bytecode_is_not_trusted_by_the_first_process_to_load_an_edited_file(rig):
    inner, second = write_shelf(rig, rig.folder / "libs", "old"), 10**18
    os.utime(inner, ns=(second, second))
    py_compile.compile(inner, invalidation_mode=py_compile.PycInvalidationMode.TIMESTAMP)
    rig.file("app.py", USES["in a call"])
    client = rig.start(env={"PYTHONPATH": str(rig.folder / "libs")})
    write_shelf(rig, rig.folder / "libs", "new")
    os.utime(inner, ns=(second, second))
    assert client.call("app.word") == "new"


@pytest.mark.parametrize(
    "path", ["first/plain.py", "libs/plain/__init__.py", "libs/extra.py", "libs/shelf/fast.py"]
)
def test_a_new_file_that_an_import_would_now_find_is_a_change(rig, path):
    tries = """
    from plain import WORD
    try: from extra import WORD
    except ImportError: pass
    try: from .fast import WORD
    except ImportError: pass
    """
    write_shelf(rig, rig.folder / "libs", "")
    rig.file("libs/shelf/inner.py", tries, rig.folder)
    rig.file("libs/plain.py", "WORD = 'old'", rig.folder)
    rig.file("app.py", USES["preloaded"])
    client = rig.start(env={"PYTHONPATH": f"{rig.folder}/first:{rig.folder}/libs"})
    rig.file("libs/unrelated.py", "", rig.folder)
    assert (client.call("app.word"), rig.deploy().started) == ("old", [])
    rig.file(path, "WORD = 'new'", rig.folder)
    assert rig.problems() == {"libraries"}
    assert (rig.deploy().started, client.call("app.word")) == (["app"], "new")
    assert rig.deploy().started == []


@pytest.mark.parametrize("folder", ["new", "listed"])
def test_a_new_file_is_found_though_python_remembers_its_folder_as_empty(rig, folder):
    write_shelf(rig, rig.folder / "libs", "old")
    (listed := rig.folder / "listed").mkdir()
    os.utime(listed, (0, 0))
    # The name is put together in the call, so that no process can load the library earlier.
    rig.plugin("app", "@plugin.tool\ndef word(): return __import__('shelf' + '.inner').inner.WORD")
    client = rig.start(env={"PYTHONPATH": f"{rig.folder}/new:{listed}:{rig.folder}/libs"})
    write_shelf(rig, rig.folder / folder, "new")
    os.utime(listed, (0, 0))  # A coarse clock gives two changes the same time.
    assert (client.call("app.word"), rig.deploy().started) == ("new", [])


def install_as_editable(rig, use):
    """Returns the file that says which checkout it leads to: `old` for now, and later `new`."""
    venv = rig.folder / "venv"
    subprocess.run([sys.executable, "-m", "venv", "--without-pip", venv], check=True)
    pointer = next(venv.glob("lib/*/site-packages")) / "shelf.pth"
    for word in ("old", "new"):
        write_shelf(rig, rig.folder / word, word)
    pointer.write_text(f"{rig.folder}/old\n")
    rig.config('[plugins.app]\npython = "../venv"')
    rig.file("app.py", USES[use])
    return pointer


@pytest.mark.parametrize("use", USES)
def test_an_editable_install_that_leads_to_another_checkout_is_a_change(rig, use):
    pointer = install_as_editable(rig, use)
    client = rig.start()
    assert client.call("app.word") == "old"
    pointer.write_text(f"{rig.folder}/new\n")
    assert (rig.deploy().started, client.call("app.word")) == (["app"], "new")


def test_so_it_is_if_a_starting_process_had_only_just_read_where_it_leads(rig):
    pointer = install_as_editable(rig, "preloaded")
    # Python runs this line right after it has read the pointer, and before any code of ours.
    redirect = f"os.rename('redirect', {str(pointer)!r})"
    pointer.with_name("zz.pth").write_text(f"import os; os.path.exists('redirect') and {redirect}")
    rig.file("redirect", f"{rig.folder}/new\n", rig.folder)
    client = rig.start()
    rig.deploy()
    assert client.call("app.word") == "new" and not (rig.folder / "redirect").exists()


def test_a_forced_deploy_imports_the_libraries_anew(rig):
    inner = write_shelf(rig, rig.folder / "libs", "")
    inner.write_text("import time; WORD = time.monotonic_ns()")  # No watch can see this.
    rig.file("app.py", USES["preloaded"])
    client = rig.start(env={"PYTHONPATH": str(rig.folder / "libs")})
    before = client.call("app.word")
    client.deploy(rig.bundle, force=True)
    assert client.call("app.word") > before


def test_a_library_that_is_broken_fails_the_deploy_and_the_old_worker_serves_on(rig, client):
    rig.file("libs/shelf/inner.py", "raise ValueError('half installed')", rig.folder)
    assert "half installed" in rig.cli("deploy", "plugins", code=1).stderr
    assert client.call("app.word") == "old"
    until(lambda: rig.problems() == {"deploy", "libraries"})


def test_a_file_that_an_installer_links_elsewhere_has_not_changed(rig):
    inner = write_shelf(rig, rig.folder / "libs", "old")
    os.link(inner, rig.folder / "cache")
    rig.file("app.py", USES["preloaded"])
    rig.start(env={"PYTHONPATH": str(rig.folder / "libs")})
    os.link(inner, rig.folder / "another environment")
    assert rig.deploy().started == []
    for name in ("cache", "another environment"):
        os.unlink(rig.folder / name)
    assert rig.deploy().started == []


def test_a_module_that_a_library_writes_for_itself_is_no_change(rig):
    generates = """
    import sys, tempfile
    with tempfile.TemporaryDirectory() as folder:
        with open(folder + "/made.py", "w") as file: file.write("WORD = 'made'")
        sys.path.append(folder)
        from made import WORD
    """
    write_shelf(rig, rig.folder / "libs", "")
    rig.file("libs/shelf/inner.py", generates, rig.folder)
    rig.file("app.py", USES["preloaded"])
    client = rig.start(env={"PYTHONPATH": str(rig.folder / "libs")})
    assert (client.call("app.word"), rig.deploy().started, rig.problems()) == ("made", [], set())
