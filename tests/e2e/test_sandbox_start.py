"""A sandbox holds before anything of the bundle's runs, and no deploy loosens an overlay's."""

import shutil
import subprocess
import sys
import venv
import zipfile
from pathlib import Path

import pytest
from forked_start import FORKS
from rig import until, version
from sandboxed import PROBE, attempt, do, needs_sandbox
from wheels import USES_SAMPLE, offline_settings, write_project, write_wheel

import genswap

pytestmark = needs_sandbox
STRICT = "[plugins.app.sandbox]\n"
EVERY = '[plugins."*".sandbox]\n'
SITE = f"lib/python3.{sys.version_info.minor}/site-packages"


def trespass(rig):
    """One line that says so if it is run, and leaves a mark if it is not confined."""
    return f"import os; os.write(2, b'it has run\\n'); open({str(rig.folder / 'mark')!r}, 'a')"


def in_a_library(rig):
    rig.file(
        "libraries/early.py", f"try: exec({trespass(rig)!r})\nexcept OSError: pass", rig.folder
    )
    rig.plugin("app", version(2))
    rig.file("app.py", "import early\n" + (rig.bundle / "app.py").read_text())
    return f"env = {{PYTHONPATH = '{rig.folder}/libraries'}}", "read = ['libraries']"


def in_a_preloaded_package(rig):
    rig.file("lib/__init__.py", f"try: exec({trespass(rig)!r})\nexcept OSError: pass")
    return "preload = ['lib']", ""


def in_a_path_file(rig):
    venv.create(rig.folder / "venv", symlinks=True)
    rig.file(f"venv/{SITE}/early.pth", trespass(rig), rig.folder)
    return f"python = '{rig.folder}/venv'", ""


def in_its_python(rig):
    lines = f'#!/bin/sh\necho it has run\ntrue > {rig.folder}/mark\nexec {sys.executable} "$@"\n'
    rig.file("python", lines, rig.folder).chmod(0o755)
    return f"python = '{rig.folder}/python'", "run = ['./python']"


def in_a_preloaded_object(rig):
    if not shutil.which("cc"):
        pytest.skip("needs a C compiler")
    source = f"""
        #include <sys/stat.h>
        #include <unistd.h>
        __attribute__((constructor)) static void early(void) {{
            write(2, "it has run\\n", 11);
            mkdir("{rig.folder}/mark", 0700);
        }}
    """
    rig.file("early.c", source, rig.folder)
    subprocess.run(["cc", "-shared", "-fPIC", "-oearly.so", "early.c"], cwd=rig.folder, check=True)
    return f"env = {{LD_PRELOAD = '{rig.folder}/early.so'}}", "read = ['early.so']"


def in_a_preloaded_object_beside_requirements(rig):
    table, grants = in_a_preloaded_object(rig)
    return f"{table}\nrequires = ['sample']", grants


def in_a_wheel(rig):
    wheel = write_wheel(rig.folder / "wheels", 3)
    with zipfile.ZipFile(wheel, "a") as archive:
        archive.writestr("early.pth", trespass(rig))
        archive.writestr("sample-3.data/data/genswap-complete.draft/in-the-way", "")
    return f"requires = ['{wheel}']", ""


@pytest.mark.parametrize("dry_run", [False, True], ids=["deploy", "dry run"])
@pytest.mark.parametrize(
    "plant",
    [
        in_a_library,
        in_a_preloaded_package,
        in_a_path_file,
        in_its_python,
        in_a_preloaded_object,
        in_a_preloaded_object_beside_requirements,
        in_a_wheel,
    ],
)
def test_what_runs_before_the_plugin_is_confined_too(rig, plant, dry_run):
    rig.plugin("app", version(1))
    client = rig.start(env=offline_settings(rig))
    table, grants = plant(rig)
    rig.config(f"[plugins.app]\n{table}\n{STRICT}{grants}")
    client.deploy(rig.bundle, dry_run=dry_run)
    until(lambda: any("it has run" in each["text"] for each in rig.log("output")))
    assert not (rig.folder / "mark").exists()

    rig.config(f"[plugins.app]\n{table}")
    client.deploy(rig.bundle, dry_run=dry_run)
    assert (rig.folder / "mark").exists()


def test_it_holds_under_a_python_that_was_built_for_an_old_c_library(rig):
    """conda-forge's builds are such, and have no `os.memfd_create`."""
    rig.file("old/sitecustomize.py", "import os; vars(os).pop('memfd_create', None)", rig.folder)
    rig.config(STRICT)
    rig.plugin("app", PROBE)
    client = rig.start(env={"PYTHONPATH": str(rig.folder / "old")})
    assert attempt(client, "app", "socket.socket().listen()") == "PermissionError"


def test_its_own_environment_is_compiled_and_is_found_by_its_children(rig):
    rig.config(f"[plugins.app]\nrequires = ['sample==1']\n{STRICT}")
    rig.plugin("app", USES_SAMPLE + PROBE)
    client = rig.start(env=offline_settings(rig))
    assert client.call("app.which") == 1
    assert Path(do(client, "app", "result = sample.inner.__cached__")).exists()
    program = "f'import sys; sys.path[:] = {sys.path}; import sample, genswap'"
    assert (
        attempt(client, "app", f"subprocess.check_call([sys.executable, '-c', {program}])") == "ok"
    )
    block = '# /// script\n# dependencies = ["sample==2"]\n# [tool.uv]\n# offline = true\n# ///\n'
    rig.config(STRICT)
    rig.deploy(app=block + USES_SAMPLE)
    assert client.call("app.which") == 2


def test_a_requirement_that_would_have_to_be_built_is_refused(rig):
    rig.plugin("app", version(1))
    client = rig.start(env=offline_settings(rig))
    project = rig.folder / "built-1"
    write_project(rig, project, "built")
    with open(project / "backend.py", "a") as backend:
        backend.write(trespass(rig))
    found = rig.folder / "found"
    shutil.make_archive(found / "sample-7", "gztar", rig.folder, project.name)
    tables = [
        f"requires = ['{project}']",
        f"requires = ['sample @ {project.as_uri()}']",
        f"requires = ['sample==7']\nenv = {{UV_FIND_LINKS = '{found}'}}",
        "requires = ['sample']\nenv = {UV_NO_BUILD = 'false'}",
    ]
    blocks = [
        f'[tool.uv.sources]\n# sample = {{path = "{project}", editable = true}}',
        "[tool.uv]\n# keyring-provider = 'subprocess'",
        f"requires-python = '{project}/backend.py'",
    ]
    sources = [f'# /// script\n# dependencies = ["sample"]\n# {it}\n# ///\n' for it in blocks]
    for table, source in [*((it, "") for it in tables), *(("", it) for it in sources)]:
        rig.config(f"[plugins.app]\n{table}\n{STRICT}")
        with pytest.raises(genswap.DeployFailedError, match="wheel"):
            rig.deploy(app=source + USES_SAMPLE)
    assert not (rig.folder / "mark").exists()
    rig.config(f"[plugins.app]\n{tables[0]}")
    rig.deploy(app=USES_SAMPLE)
    assert client.call("app.which") == "built" and (rig.folder / "mark").exists()


def serve_under(rig, overlay, **plugins):
    rig.file("prod.toml", overlay, rig.folder)
    for name, source in plugins.items():
        rig.plugin(name, source)
    return rig.start("--overlay", "prod.toml")


def test_an_overlays_table_replaces_the_bundles_and_a_star_covers_the_rest(rig):
    for name in ("a", "b"):
        rig.file(f"{name}/file", name, rig.folder)
    overlay = f"{EVERY}{STRICT}read = ['a']\n[plugins.tuned]\nthreads = 2"
    rig.config(f"{STRICT}read = ['b']\n[plugins.loose.sandbox]\nread = ['a', 'b']")
    client = serve_under(rig, overlay, app=PROBE, loose=PROBE, tuned=PROBE)
    assert [it for it in rig.deploy(new=PROBE).warnings if "*" in it] == []

    def readable(plugin):
        return [name for name in "ab" if attempt(client, plugin, f"open('{name}/file')") == "ok"]

    assert [*map(readable, ("app", "loose", "tuned", "new"))] == [["a"], [], [], []]
    with pytest.raises(genswap.PluginError, match=r"sandbox of loose in the overlay \S*prod.toml"):
        do(client, "loose", "open('a/file')")
    assert client.status().plugins["new"].sandbox.from_overlay

    rig.file("prod.toml", f"{EVERY}read = ['b']", rig.folder)
    client.rollback()
    assert [*map(readable, ("app", "loose", "tuned"))] == [["b"]] * 3


def test_what_a_bundle_names_as_its_python_opens_nothing_else(rig):
    secret = rig.file("private/lib/secret", "key", rig.folder)
    client = serve_under(rig, EVERY, app=PROBE)
    venv.create(rig.bundle / "venv", symlinks=True)
    (rig.bundle / "venv/share").symlink_to(secret.parent)
    rig.file(f"venv/{SITE}/far.pth", str(secret.parent))
    with open(rig.bundle / "venv/pyvenv.cfg", "a") as settings:
        settings.write(f"home = {rig.folder}/private/bin\n")
    rig.config(f"[plugins.app]\npython = 'venv'\nenv = {{PYTHONPATH = '{secret.parent}'}}")
    rig.deploy()
    assert do(client, "app", "result = sys.prefix") == str(rig.bundle / "venv")
    assert attempt(client, "app", f"open('{secret}')") == "PermissionError"

    rig.file("private/bin/python", f'#!/bin/sh\nexec {sys.executable} "$@"', rig.folder).chmod(
        0o755
    )
    rig.config(f"[plugins.app]\npython = '{rig.folder}/private'")
    with pytest.raises(genswap.DeployFailedError, match=r"cannot be started in its sandbox.*`run`"):
        rig.deploy()


def test_links_in_its_own_data_do_not_lead_its_program_elsewhere(rig):
    """As text, the path comes down to one in /usr/bin. Through its links it is the secret."""
    secret = rig.file("private/secret", "the key itself", rig.folder)
    client, data = serve_under(rig, EVERY, app=PROBE), rig.state / "data/app"
    depth = len(data.parts)
    lure = (
        f"deep = ctx.data_dir / ('x/' * {depth}); deep.mkdir(parents=True)\n"
        "(ctx.data_dir / 'link').symlink_to(deep); (ctx.data_dir / 'usr/bin').mkdir(parents=True)\n"
        f"(ctx.data_dir / 'usr/bin/true').symlink_to('{secret}')"
    )
    do(client, "app", lure)
    secret.chmod(0o755)
    (rig.bundle / "app.py").unlink()
    rig.file("start", f"#!{data}/link/{'../' * depth}usr/bin/true\n").chmod(0o755)
    reads = f"try: print(open('{secret}').read())\nexcept OSError as error: print(error)"
    rig.file("sitecustomize.py", reads, data)
    rig.config(f"[plugins.app]\ncommand = ['{{bundle}}/start']\nenv = {{PYTHONPATH = '{data}'}}")
    client.deploy(rig.bundle, dry_run=True)
    until(lambda: str(secret) in rig.stderr() or "the key itself" in rig.stderr())
    assert "the key itself" not in rig.stderr()


def test_one_plugin_cannot_redirect_anothers_grant(rig):
    (rig.folder / "out/reports").mkdir(parents=True)
    tables = "[plugins.a.sandbox]\nwrite = ['out']\n[plugins.b.sandbox]\nwrite = ['out/reports']"
    client = serve_under(rig, tables, a=PROBE)
    do(client, "a", f"os.rmdir('out/reports'); os.symlink('{rig.bundle}', 'out/reports')")
    with pytest.raises(genswap.DeployFailedError, match="a link that a plugin may have made"):
        rig.deploy(b=PROBE)


def test_an_old_uv_does_not_build_for_a_sandbox(rig):
    rig.file("old/uv.py", f"def find_uv_bin(): return '{rig.folder}/old/uv'", rig.folder)
    rig.file("old/uv", "#!/bin/sh\necho uv 0.11.0", rig.folder).chmod(0o755)
    rig.plugin("app", version(1))
    rig.start(env={"PYTHONPATH": str(rig.folder / "old")})
    rig.config(f"[plugins.app]\nrequires = ['sample']\n{STRICT}")
    with pytest.raises(genswap.DeployFailedError, match=r"needs uv 0\.12.*0\.11\.0"):
        rig.deploy()


@pytest.mark.parametrize("target", ["private/secret", "private"])
def test_a_link_that_leads_out_of_the_bundle_is_refused(rig, target):
    rig.file("private/secret", "the key itself", rig.folder)
    (rig.bundle / "inner").symlink_to(rig.file("data/prices", "1"))
    client = serve_under(rig, EVERY, app=version(1))
    (rig.bundle / "link").symlink_to(rig.folder / target)
    for _ in range(2):  # The second look finds the file as it was.
        with pytest.raises(genswap.BundleInvalidError, match=r"plugins/link.* leads out"):
            rig.deploy(app=version(2))
    stored = (path for path in rig.state.rglob("*") if path.is_file())
    assert [path for path in stored if b"the key itself" in path.read_bytes()] == []

    rig.config("exclude = ['link']")
    rig.deploy()
    assert client.call("app.version") == 2
    rig.config("")
    rig.file("prod.toml", "", rig.folder)
    assert rig.deploy().changed


@pytest.mark.parametrize(
    ("overlay", "words"),
    [
        (f"{EVERY}read = []\nraed = []", r"line 3: unknown key `plugins.\*.sandbox.raed`"),
        (f"{STRICT}connect = 443", r"line 2: `plugins.app.sandbox.connect`.*list"),
        ('[plugins."*"]\nthreads = 2', "line 2: .* only a `sandbox`"),
        ("[plugins.app]\nsandbox = false", "line 2: `plugins.app.sandbox` must be a table"),
    ],
)
def test_a_fault_in_an_overlays_table_is_named_with_its_line(rig, overlay, words):
    serve_under(rig, "", app=version(1))
    rig.file("prod.toml", overlay, rig.folder)
    with pytest.raises(genswap.BundleInvalidError, match=words):
        rig.deploy()


@pytest.mark.skipif(not FORKS, reason="needs templates")
def test_a_fork_that_comes_after_its_deploy_has_failed_does_not_live_on(rig):
    rig.plugin("app", version(1))
    rig.start()
    until(lambda: rig.titled("spare"))
    before = len(rig.family())
    go = rig.folder / "go"
    waits = f"import os, time\nwhile not os.path.exists({str(go)!r}): time.sleep(0.01)"
    rig.file("libraries/sitecustomize.py", waits, rig.folder)
    table = f"env = {{PYTHONPATH = '{rig.folder}/libraries'}}"
    rig.config(f"[plugins.late]\n{table}\n[plugins.late.sandbox]\nread = ['libraries']")
    for _ in range(2):  # The second deploy begins once the first one's workers are given up.
        with pytest.raises(genswap.DeployFailedError):
            rig.deploy(late=version(1), broken="raise ValueError")
    go.touch()  # The template now finds the order for a fork that nobody waits for.
    until(lambda: len(rig.titled("spare")) == 1 and len(rig.family()) == before)
