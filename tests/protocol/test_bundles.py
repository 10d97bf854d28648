"""What a bundle is: its files, its ID, its plugins, its settings and its manifest."""

import os
import shutil
import subprocess
import time

import pytest
from rig import PRELUDE, version

import genswap
from genswap import BundleInvalidError
from genswap._cli.project import read_bundle
from genswap.protocol.bundle import tree as trees


def scan(folder):
    return trees.Scanner().scan(str(folder), time.time_ns())


def read(folder):
    return read_bundle(scan(folder))


def test_the_id_depends_on_paths_bytes_and_run_bits_alone(rig):
    rig.file("a.py", "plugin = 1")
    data = rig.file("data/é.txt", "x")
    original = scan(rig.bundle).generation
    assert original == "ee1c6e982ba9feab"  # Hosts store IDs, so the hash must never change.
    copy = shutil.copytree(rig.bundle, rig.folder / "elsewhere")
    os.utime(copy / "a.py", (0, 0))
    (copy / "data/é.txt").rename(copy / "data/e\u0301.txt")
    assert scan(copy).generation == original
    seen = {original}
    for change in (
        lambda: data.chmod(0o755),
        lambda: data.write_text("y"),
        lambda: data.rename(data.with_name("f")),
    ):
        change()
        seen.add(scan(rig.bundle).generation)
    assert len(seen) == 4


def test_what_is_left_out(rig):
    rig.config('exclude = ["docs/", "*.log", "!keep.log"]')
    left_out = ".env .git/x __pycache__/a b.pyc c~ #d# e.swp env/pyvenv.cfg node_modules/f docs/g"
    for name in [*left_out.split(), "sub/h.log", "state/warden.lock", "state/endpoint", "keep.log"]:
        rig.file(name, "")
    os.mkfifo(rig.bundle / "fifo")
    (rig.bundle / "dangling.log").symlink_to("nowhere")
    (rig.bundle / "linked").symlink_to(rig.file("outside/i", "", rig.folder).parent)
    assert sorted(scan(rig.bundle).files) == ["genswap.toml", "keep.log", "linked/i"]


@pytest.mark.parametrize(
    ("exclude", "brought"),
    [
        ("!.env", ".env sub/.env"),
        ("!/.env", ".env"),
        ("!sub/.env", "sub/.env"),
        ("!**/.env*", ".env .env.local sub/.env"),
        ("!.env,sub/", ".env"),
        ("!.env,.env", ""),
        ("!*.json,!*,!?env,!sub/", ""),
        ("!.config/", ".config/a.json .config/b"),
        ("!.config/,b", ".config/a.json"),
        ("!.config/a.json", ".config/a.json"),
        ("!.config/.key", ".config/.key"),
    ],
)
def test_only_a_pattern_that_spells_the_dot_brings_in_a_dot_file(rig, exclude, brought):
    rig.config(f"exclude = {exclude.split(',')}")
    names = ".env .env.local .env.swp .hidden.json sub/.env .config/a.json .config/b .config/.key"
    for name in names.split():
        rig.file(name, "")
    assert sorted(scan(rig.bundle).files) == sorted([*brought.split(), "genswap.toml"])


@pytest.mark.parametrize(
    "lines",
    [
        "*,!*/,!*.py",
        "docs/**,!docs/k.md",
        "docs/**/",
        "**/s/**,!*.py",
        "*/,!docs/",
        "docs,!docs/k.md",
        "docs/*,!docs/s",
        "/s,k.m? ,# a.py,!",
        "s/,**/x.[k-m]og",
        "**,!/a.py",
    ],
)
def test_exclude_agrees_with_git(rig, lines):
    for name in ("a.py", "s", "x.log", "docs/k.md", "docs/x.log", "docs/s/m.py", "docs/s/t/u"):
        rig.file(name, "")
    rig.file(".gitignore", lines.replace(",", "\n"))
    git = "git init --quiet && git ls-files --others --exclude-from=.gitignore"
    listed = subprocess.check_output(git, shell=True, cwd=rig.bundle, text=True).split()
    rig.config(f"exclude = {lines.split(',')}")
    assert {*scan(rig.bundle).files, ".gitignore"} == {*listed, ".gitignore", "genswap.toml"}


@pytest.mark.parametrize("target", [".", "nowhere"])
def test_a_link_that_loops_or_dangles_is_named(rig, target):
    (rig.bundle / "link").symlink_to(target)
    with pytest.raises(BundleInvalidError, match="link"):
        scan(rig.bundle)


def test_an_edit_of_the_same_size_and_time_is_seen(rig):
    scanner, path = trees.Scanner(), rig.file("a.py", "1")
    seen = set()
    for text in "2345":
        status = path.stat()
        path.write_text(text)
        os.utime(path, ns=(status.st_atime_ns, status.st_mtime_ns))
        seen.add(scanner.scan(str(rig.bundle), time.time_ns()).generation)
    assert len(seen) == 4


def test_too_many_files_or_bytes(rig):
    with open(rig.bundle / "huge", "wb") as file:
        file.truncate(100 * 2**30)  # Sparse, and refused before it is read.
    with pytest.raises(BundleInvalidError, match="512 MiB"):
        scan(rig.bundle)
    (rig.bundle / "huge").write_text("")
    for number in range(20_000):
        os.link(rig.bundle / "huge", rig.bundle / str(number))
    with pytest.raises(BundleInvalidError, match="20,000 files"):
        scan(rig.bundle)


@pytest.mark.parametrize(
    ("source", "is_plugin"),
    [
        ("plugin = make()", True),
        ("plugin: Plugin = make()", True),
        ("from .core import plugin", True),
        ("from x import y as plugin", True),
        ("try:\n  a, plugin = 1, 2\nfinally: pass", True),
        ("def f():\n  plugin = 1", False),
        ("plugin: int", False),
        ("for plugin in []: pass", False),
        ("x = [plugin for plugin in []]  # plugin = 1", False),
    ],
)
def test_plugins_are_found_without_running_them(rig, source, is_plugin):
    rig.file("a.py", source)
    rig.file("b/__init__.py", source)
    rig.file("b/deeper.py", "plugin = 1")
    assert list(read(rig.bundle).plugins) == (["a", "b"] if is_plugin else [])


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16", "utf-16-le", "utf-16-be"])
@pytest.mark.parametrize("newline", ["\r\n", "\r"])
def test_settings_are_read_as_people_save_them(rig, encoding, newline):
    rig.plugin("a", "")
    text = '[plugins.a]\nconfig = { word = "café" }\n'
    rig.config(text)
    clean = read(rig.bundle)
    (rig.bundle / "genswap.toml").write_bytes(text.replace("\n", newline).encode(encoding))
    assert read(rig.bundle).plugins == clean.plugins


@pytest.mark.parametrize(
    ("text", "said"),
    [
        ("drain_buget = 1", "`drain_buget`. Did you mean 'drain_budget'"),
        ('retire_after = "30"', "`retire_after`.*without quotes"),
        ("start_timeout = nan", "start_timeout"),
        ('exclude = "docs"', "as a list"),
        ("[plugins.a]\nthreads = 0", "plugins.a.threads"),
        ("[plugins.a]\norder = 99999999999999999999", "plugins.a.order"),
        ("[plugins.a]\nthread = 1", "Did you mean 'threads'"),
        ("[plugins.a]\nenv = { X = 1 }", "plugins.a.env"),
        ('[plugins.a]\nmax_memory = "lots"', "max_memory"),
        ("[plugins.aa]", "names no plugin. Did you mean 'a'"),
        ("[settings]\nbig = 99999999999999999999", "`settings`.*cannot be sent"),
        ("plugins = 1", "tables"),
        ("[plugins]\na = 1", "`plugins.a` must be a table"),
        ("a = = 1", "line 1"),
        ("# caf\udce9", "line 1 is not UTF-8"),
    ],
)
def test_a_bad_setting_names_the_file_and_the_key(rig, text, said):
    rig.plugin("a", "")
    (rig.bundle / "genswap.toml").write_bytes(text.encode(errors="surrogateescape"))
    with pytest.raises(BundleInvalidError, match=said) as caught:
        read(rig.bundle)
    assert caught.value.details["path"].endswith("genswap.toml")


def test_the_manifest_names_the_generation_and_catches_a_half_copy(rig):
    client = rig.serve(app=version(1))
    with pytest.raises(BundleInvalidError, match="genswap build"):
        genswap.read_generation(rig.bundle)
    data = rig.file("data.txt", "whole")
    built = rig.json("build", rig.bundle, state=False)["generation"]
    assert genswap.read_generation(rig.bundle) == client.status().undeployed == built
    assert "undeployed" in rig.cli("doctor", code=1).stdout
    data.write_text("who")
    with pytest.raises(BundleInvalidError, match=r"data\.txt differs"):
        rig.deploy()
    data.write_text("whole")
    assert rig.deploy().generation == built
    assert client.status().undeployed is None
    assert [each["generation"] for each in rig.log("undeployed")] == [built]


def test_a_folder_that_is_no_bundle_leaves_the_live_generation_alone(rig):
    client = rig.serve(app=version(1))
    rig.file("helper.py", "", rig.folder / "only-helpers")
    for name in ("missing", "only-helpers", "only-helpers/helper.py"):
        with pytest.raises(BundleInvalidError):
            client.deploy(rig.folder / name)
    assert client.call("app.version") == 1


def test_packages_helpers_data_and_names_that_clash(rig):
    for name in ("random.py", "zmq.py"):
        rig.file(name, "raise SystemExit('the working directory was imported')", rig.folder)
    rig.file("pack/__init__.py", "from .core import plugin\nimport pack.tools")
    rig.file("pack/core.py", PRELUDE)
    rig.file(
        "pack/tools.py",
        """
        import pathlib, colorsys, helpers.deep
        from pack.core import plugin
        @plugin.tool
        def read():
            text = (pathlib.Path(__file__).resolve().parent.parent / "data.txt").read_text()
            return text, helpers.deep.WORD, colorsys.WORD
        """,
    )
    rig.file("helpers/deep.py", "WORD = 'deep'")
    rig.file("colorsys.py", "WORD = 'ours'")
    rig.file("data.txt", "data")
    rig.file("off.py", "plugin = not python")
    rig.config("[plugins.off]\nenabled = false")
    client = rig.serve(
        calendar="import calendar\n@plugin.tool\ndef leap(): return calendar.isleap(2028)"
    )
    assert client.call("pack.read") == ["data", "deep", "ours"]
    assert client.call("calendar.leap") is True
    rig.file("json.py", "")
    with pytest.raises(genswap.DeployFailedError, match="helper 'json'"):
        rig.deploy()


def test_long_paths_with_spaces_and_accents(rig):
    rig.bundle = rig.folder / ("dossier à noms très longs " * 8) / "plugins"
    rig.state = rig.bundle / "state inside"
    rig.client = genswap.Client(rig.state)
    name = "p" * 60
    client = rig.serve(**{name: version(1)})
    endpoint = (rig.state / "endpoint").read_text()
    assert not rig.deploy().changed
    rig.deploy(**{name: version(2)})
    rig.stop()
    rig.start()
    assert (client.call(f"{name}.version"), (rig.state / "endpoint").read_text()) == (2, endpoint)


def test_a_plugin_file_is_read_as_people_save_it(rig):
    source = PRELUDE + version("café")
    forms = {
        "bom": source.encode("utf-8-sig"),
        "crlf": source.replace("\n", "\r\n").encode(),
        "cr": source.replace("\n", "\r").encode(),
        "déclaré à part": f"# coding: cp1252\n{source}".encode("cp1252"),
    }
    for name, data in forms.items():
        (rig.bundle / f"{name}.py").write_bytes(data)
    client = rig.start()
    assert {client.call(f"{name}.version") for name in forms} == {"café"}
    for encoding, said in (("utf-16", "save it as UTF-8"), ("cp1252", "(?i)utf-8")):
        (rig.bundle / "bom.py").write_bytes(source.encode(encoding))
        with pytest.raises(genswap.DeployFailedError, match=said):
            rig.deploy()
