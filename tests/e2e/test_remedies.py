"""Where ordinary Python cannot work as it is, the remedy names what makes it work."""

import pytest
from rig import version

from genswap import DeployFailedError, PluginError

ON_WRONG_THREAD = {
    "sqlite": """
        import sqlite3
        @plugin.setup
        def connect():
            global db
            db = sqlite3.connect(":memory:")
        @plugin.tool
        def use(): db.execute("SELECT 1")
    """,
    "sqlite, wrapped by a library": """
        import sqlite3
        db = sqlite3.connect(":memory:")
        @plugin.tool
        async def use():
            try: db.execute("SELECT 1")
            except sqlite3.Error as error: raise RuntimeError("the query failed") from error
    """,
    "SQLAlchemy's database in memory": """
        from sqlalchemy import create_engine, text
        engine = create_engine("sqlite://")
        with engine.begin() as db: db.execute(text("CREATE TABLE notes (body)"))
        @plugin.tool
        def use():
            with engine.begin() as db: db.execute(text("SELECT * FROM notes"))
    """,
    "a signal handler": """
        import signal
        @plugin.tool
        def use(): signal.signal(signal.SIGALRM, signal.SIG_IGN)
    """,
    "a thread's own value": """
        import threading
        mine = threading.local()
        mine.value = None
        @plugin.tool
        def use(): return mine.value
    """,
    "the import's loop": """
        asyncio.set_event_loop(loop := asyncio.new_event_loop())
        @plugin.setup
        async def starts_it(): pass
        @plugin.tool
        def use():
            loop.call_soon(loop.stop)
            loop.run_forever()
    """,
    "the current loop": """
        asyncio.set_event_loop(asyncio.new_event_loop())
        @plugin.tool
        def use(): asyncio.get_event_loop().run_until_complete(asyncio.sleep(0))
    """,
}


@pytest.mark.parametrize("what", ON_WRONG_THREAD)
def test_a_failure_on_the_wrong_thread_names_threads_and_that_works(rig, what):
    client = rig.serve(app=ON_WRONG_THREAD[what])
    with pytest.raises(PluginError) as caught:
        client.call("app.use")
    assert "`threads = 1`" in caught.value.remedy
    rig.config("[plugins.app]\nthreads = 1")
    rig.deploy()
    assert client.call("app.use") is None


def test_a_setup_and_a_cleanup_on_the_wrong_thread_name_it_too(rig):
    source = """
    import signal
    @plugin.{}
    async def listen(): asyncio.get_running_loop().add_signal_handler(signal.SIGUSR1, print)
    """
    rig.serve(app=source.format("cleanup"))
    with pytest.raises(DeployFailedError, match="`threads = 1`"):
        rig.deploy(app=source.format("setup"))
    rig.stop()
    assert "`threads = 1`" in rig.logged("cleanup_failed")["remedy"]


def test_a_held_duckdb_file_names_exclusive_and_that_works(rig):
    source = """
@plugin.setup
def connect(ctx: Context):
    global db
    import duckdb
    db = duckdb.connect(ctx.data_dir / "shop.duckdb")
"""
    client = rig.serve(app=version(1, source))
    with pytest.raises(DeployFailedError) as caught:
        rig.deploy(app=version(2, source))
    assert "`exclusive = true`" in caught.value.remedy
    rig.config("[plugins.app]\nexclusive = true")
    rig.deploy()
    assert client.call("app.version") == 2


def test_a_lock_that_is_taken_at_import_must_move_to_a_setup(rig):
    source = "import fcntl\nfcntl.flock(file := open('lock', 'w'), fcntl.LOCK_EX | fcntl.LOCK_NB)"
    rig.serve(app=version(1, source))
    with pytest.raises(DeployFailedError, match=r"in a setup instead of at import.*`exclusive"):
        rig.deploy(app=version(2, source))


@pytest.fixture(scope="module")
def reader(shared_rig):
    shared_rig.file("prices.csv", "")
    shared_rig.file(".secret", "")
    source = "HERE = os.path.dirname(__file__)\n@plugin.tool\ndef read(path): open(eval(path))"
    return shared_rig.serve(app=source)


@pytest.mark.parametrize(
    ("path", "said"),
    [
        ("'prices.csv'", "`Path(__file__).parent`"),
        ("HERE + '/.secret'", "`exclude`"),
        ("HERE + '/notes.json'", "`ctx.data_dir`"),
        ("HERE + '/../settings.toml'", "Move the file into the bundle"),
        ("'nowhere'", "traceback"),
    ],
)
def test_a_missing_file_says_where_to_keep_it(reader, path, said):
    with pytest.raises(PluginError) as caught:
        reader.call("app.read", {"path": path})
    assert said in caught.value.remedy


def test_code_above_the_bundle_is_not_taken_for_a_missing_package(rig):
    rig.serve(app=version(1))
    with pytest.raises(DeployFailedError, match="Move that code into the bundle"):
        rig.deploy(app="sys.path.append(os.path.dirname(__file__) + '/../src')\nimport mine")
