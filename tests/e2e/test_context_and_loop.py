"""A plugin has one context, one event loop and one lifetime, as under `asyncio.run`."""

import sys

import pytest
from rig import PRELUDE, alive, until, version

both_ways = pytest.mark.parametrize("threads", [1, 16], ids=["one thread", "a pool"])
# From Python 3.14 on, a script too must make the loop that it wants to take at import.
TAKE_LOOP = (
    "loop = asyncio.get_event_loop()\n"
    if sys.version_info < (3, 14)
    else "asyncio.set_event_loop(loop := asyncio.new_event_loop())\n"
)


def serve(rig, threads, source):
    rig.config(f"[plugins.app]\nthreads = {threads}")
    return rig.serve(app=source)


def end_worker(rig, how):
    pid = rig.pid("app")
    rig.deploy(app=version(2)) if how == "swap" else rig.stop()
    until(lambda: not alive(pid), "the worker has exited")


CONTEXT = """
import contextvars, decimal
decimal.getcontext().prec = 5
names = "at_import plain_setup async_setup last_setup user".split()
at_import, plain_setup, async_setup, last_setup, user = (
    contextvars.ContextVar(name, default=None) for name in names
)
at_import.set("import")
@plugin.setup
def first(): plain_setup.set(f"{at_import.get()} 1")
@plugin.setup
async def second(): async_setup.set(f"{plain_setup.get()} 2")
@plugin.setup
def third(): last_setup.set(f"{async_setup.get()} 3")
@plugin.cleanup
async def close(): note(f"{last_setup.get()} {user.get()}")

@plugin.tool
def plain(name: str):
    found = [last_setup.get(), str(decimal.Decimal(1) / 3), user.get()]
    user.set(name)
    decimal.getcontext().prec = 2
    return found
@plugin.tool
async def coroutine(name: str): return plain(name)
@plugin.hook("look")
def look(value): return plain(value)
"""


@both_ways
def test_each_call_starts_from_what_the_start_left_and_leaves_nothing(rig, threads):
    client = serve(rig, threads, CONTEXT)
    for number in range(40):
        for tool in ("app.plain", "app.coroutine"):
            assert client.call(tool, {"name": f"user {number}"}) == [
                "import 1 2 3",
                "0.33333",
                None,
            ]
    assert client.transform("look", "user") == ["import 1 2 3", "0.33333", None]
    rig.stop()
    assert rig.notes() == ["import 1 2 3 None"]


USES_LOOP = """
made_at_import = loop.create_future()
async def begin():
    note("the import's task ran")
    made_at_import.set_result(1)
task = loop.create_task(begin())
@plugin.tool
async def coroutine():
    future = loop.create_future()
    loop.call_soon(future.set_result, 2)
    return await made_at_import + await future
@plugin.tool
def plain(): return loop.run_until_complete(coroutine())
@plugin.cleanup
def close():
    loop.run_until_complete(asyncio.sleep(0))
    loop.close()
    note("closed")
"""


@both_ways
@pytest.mark.parametrize("taker", ["the plugin", "a library"])
def test_the_loop_that_an_import_takes_runs_the_coroutines_in_every_worker(rig, threads, taker):
    rig.file("library.py", f"import asyncio\n{TAKE_LOOP}", rig.folder / "libs")
    head = PRELUDE + TAKE_LOOP if taker == "the plugin" else f"from library import loop\n{PRELUDE}"
    rig.config(f"[plugins.app]\nthreads = {threads}")
    rig.file("app.py", head + USES_LOOP)
    client = rig.start(env={"PYTHONPATH": str(rig.folder / "libs")})
    for number in (1, 2, 3):
        rig.noted("the import's task ran", number)
        assert (client.call("app.coroutine"), client.call("app.plain")) == (3, 3)
        rig.file("app.py", head + USES_LOOP + version(number))
        rig.deploy()
        rig.noted("closed", number)


def test_a_loop_that_the_plugin_runs_itself_is_left_to_it(rig):
    source = """
    import threading
    asyncio.set_event_loop(loop := asyncio.new_event_loop())
    threading.Thread(target=loop.run_forever, daemon=True).start()
    asyncio.run_coroutine_threadsafe(asyncio.sleep(0), loop).result()
    @plugin.tool
    async def waits(): return asyncio.run_coroutine_threadsafe(asyncio.sleep(0, 7), loop).result()
    """
    assert rig.serve(app=source).call("app.waits") == 7


def test_the_imports_loop_outlasts_a_setup_that_runs_another(rig):
    source = """
@plugin.setup
def begin(): asyncio.run(asyncio.sleep(0))
@plugin.tool
async def is_same(): return asyncio.get_running_loop() is loop
"""
    assert rig.serve(app=TAKE_LOOP + source).call("app.is_same")


def test_a_cleanup_may_cancel_every_task_and_wait_for_them(rig):
    source = """
    (runner := asyncio.Runner()).run(asyncio.sleep(0))
    @plugin.setup
    async def begin(): pass
    @plugin.cleanup
    async def last(): note("the last cleanup ran")
    @plugin.cleanup
    def close(): runner.close()
    """
    rig.serve(app=source)
    rig.stop()
    assert (rig.notes(), rig.log("setup_cancelled")) == (["the last cleanup ran"], [])


TASK_GROUP = """
import anyio, contextlib
stack = contextlib.AsyncExitStack()
async def work():
    while not os.path.exists("fail"):
        await asyncio.sleep(0.005)
    raise ValueError("the work failed")
@plugin.setup
async def enter():
    global group
    group = await stack.enter_async_context(anyio.create_task_group())
    stack.enter_context(anyio.CancelScope())
    group.start_soon(work)
@plugin.setup
def between(): pass
@plugin.cleanup
async def leave():
    group.cancel_scope.cancel()
    await stack.aclose()
    note("left")
@plugin.tool
async def turns():
    await asyncio.sleep(0)
    return len(asyncio.get_running_loop()._ready)
"""


@both_ways
@pytest.mark.parametrize("how", ["swap", "stop"])
def test_a_cleanup_leaves_the_task_group_that_a_setup_entered(rig, threads, how):
    serve(rig, threads, TASK_GROUP)
    end_worker(rig, how)
    assert (rig.notes(), rig.log("cleanup_failed")) == (["left"], [])


def test_a_cleanup_learns_why_a_task_group_of_asyncios_has_failed(rig):
    source = """
    group = asyncio.TaskGroup()
    async def work():
        while not os.path.exists("fail"):
            await asyncio.sleep(0.005)
        raise ValueError("the work failed")
    @plugin.setup
    async def enter(): (await group.__aenter__()).create_task(work())
    @plugin.cleanup
    async def leave(): await group.__aexit__(None, None, None)
    """
    rig.serve(app=source)
    rig.open("fail")
    rig.logged("setup_cancelled")
    rig.stop()
    assert "the work failed" in rig.logged("cleanup_failed")["traceback"]


def test_a_task_group_that_fails_is_logged_and_the_worker_serves_on_without_spinning(rig):
    client = rig.serve(app=TASK_GROUP)
    rig.open("fail")
    assert rig.logged("setup_cancelled")["plugin"] == "app"
    until(lambda: client.call("app.turns") == 0, "the loop has nothing to do")
    rig.stop()
    assert "the work failed" in rig.logged("cleanup_failed")["traceback"]


BACKGROUND = """
import atexit
atexit.register(note, "exited")
async def numbers():
    try:
        yield 1
    finally:
        await asyncio.sleep(0.01)
        note("generator closed")
async def work():
    try:
        await asyncio.Event().wait()
    finally:
        await asyncio.sleep(0.01)
        note("task unwound")
@plugin.setup
async def begin():
    global task, generator
    task, generator = asyncio.create_task(work()), numbers()
    await anext(generator)
    await asyncio.sleep(0)
"""


@both_ways
@pytest.mark.parametrize("how", ["swap", "stop"])
def test_tasks_and_generators_that_are_left_unwind_before_the_exit(rig, threads, how):
    serve(rig, threads, BACKGROUND)
    end_worker(rig, how)
    assert rig.notes() == ["task unwound", "generator closed", "exited"]


def test_a_task_that_ignores_its_cancel_is_named_and_the_exit_handlers_still_run(rig):
    source = """
    import atexit
    atexit.register(note, "exited")
    async def stubborn():
        while True:
            try: await asyncio.sleep(60)
            except BaseException: pass
    @plugin.setup
    async def begin():
        global task
        task = asyncio.create_task(stubborn())
    """
    rig.config("drain_budget = 10")
    rig.serve(app=source)
    end_worker(rig, "swap")
    assert "stubborn" in rig.logged("task_abandoned")["stack"]
    assert rig.notes() == ["exited"]


WRAPPED = """
import concurrent.futures, contextvars, functools
user = contextvars.ContextVar("user")
def wrapper(body):
    def decorate(function):
        @functools.wraps(function)
        def wrapped(*args, **kwargs): return body(lambda: function(*args, **kwargs))
        return wrapped
    return decorate
def on_thread(function):
    @functools.wraps(function)
    async def wrapped(*args, **kwargs): return await asyncio.to_thread(function, *args, **kwargs)
    return wrapped
def as_user(call):
    token = user.set("Ada")
    async def rest():
        try: return await call()
        finally: user.reset(token)
    return rest()
pool = concurrent.futures.ThreadPoolExecutor()
async def wait(ctx):
    note("began")
    while not os.path.exists("go"):
        await ctx.sleep(0.005)
    return await ctx.call("app.answers")

@plugin.setup
async def remember():
    global loop
    loop = asyncio.get_running_loop()
@plugin.setup
@wrapper(lambda call: asyncio.run(call()))
async def runs_in_setup(): note("set up")
@plugin.cleanup
@wrapper(lambda call: call())
async def hands_back_in_cleanup(): note(asyncio.get_running_loop() is loop)

@plugin.tool
async def answers(): return "answer"
@plugin.tool
@wrapper(lambda call: asyncio.run(call()))
async def runs(ctx: AsyncContext): return await wait(ctx)
@plugin.tool
@wrapper(lambda call: pool.submit(asyncio.run, call()).result())
async def waits(ctx: AsyncContext): return await wait(ctx)
@plugin.tool
@wrapper(lambda call: call())
@on_thread
def twice(ctx: Context):
    note("began")
    gate("go", ctx.sleep)
    return ctx.call("app.answers")
@plugin.tool
@wrapper(as_user)
async def hands_back(ctx: AsyncContext):
    assert asyncio.get_running_loop() is loop and user.get() == "Ada"
    return await wait(ctx)
@plugin.tool
@wrapper(lambda call: asyncio.get_event_loop().call_soon(int) and call())
async def takes_loop(ctx: AsyncContext): return await wait(ctx)
@plugin.tool
@wrapper(lambda call: asyncio.run(call()))
async def sleeps(ctx: AsyncContext):
    try:
        note("began")
        await ctx.sleep(600)
    finally:
        note("woke")
"""


@pytest.mark.parametrize("tool", ["runs", "waits", "twice", "hands_back", "takes_loop"])
def test_a_wrapped_tool_gives_its_value_and_coroutines_answer_meanwhile(rig, tool):
    client = rig.serve(app=WRAPPED)
    call = client.start(f"app.{tool}")
    rig.noted("began")
    assert client.call("app.answers") == "answer"
    rig.open("go")
    assert (call.result(), client.call(f"app.{tool}")) == ("answer", "answer")
    rig.stop()
    assert rig.notes() == ["set up", "began", "began", "True"]


NEEDS_LOOP = """
import functools
def either_way(coroutine):
    try: asyncio.get_running_loop()
    except RuntimeError: return asyncio.run(coroutine)
    return coroutine
def wrap(function):
    @functools.wraps(function)
    def wrapped():
        note("wrapper")
        return {}(function())
    return wrapped
@plugin.setup
async def remember():
    global loop
    loop = asyncio.get_running_loop()
async def is_on_loop(): return await loop.run_in_executor(None, bool, 1)
plugin.setup(wrap(is_on_loop))
plugin.tool(wrap(is_on_loop))
"""


@both_ways
@pytest.mark.parametrize("does", ["asyncio.shield", "either_way"])
def test_a_wrapper_that_uses_the_running_loop_is_called_there_and_once(rig, threads, does):
    assert serve(rig, threads, NEEDS_LOOP.format(does)).call("app.is_on_loop")
    assert rig.notes() == ["wrapper"] * 2


def test_a_cancel_reaches_a_coroutine_that_its_wrapper_runs(rig):
    call = rig.serve(app=WRAPPED).start("app.sleeps")
    rig.noted("began")
    call.cancel()
    rig.noted("woke")


GREEN = """
import threading
def tick():
    gate("tick")
    note("ticked")
threading.Thread(target=tick, daemon=True).start()
@plugin.tool
def meet(count: int):
    note("came")
    while open("notes").read().count("came") < count:
        time.sleep(0.005)
    return version()
@plugin.tool
async def coroutine(ctx: AsyncContext):
    await asyncio.sleep(0.001)
    return await asyncio.to_thread(version) + await ctx.call("app.version")
@plugin.tool
def spawns():
    import gevent
    return [each.get() for each in [gevent.spawn(version), gevent.spawn(version)]]
@plugin.cleanup
def close(): note("closed")
"""
PATCH = "from gevent import monkey\nmonkey.patch_all()\n"


@pytest.mark.parametrize("head", [PATCH, "import library\n"], ids=["the plugin", "a library"])
def test_gevent_may_patch_the_worker(rig, head):
    rig.file("library.py", PATCH, rig.folder / "libs")
    rig.file("app.py", head + PRELUDE + GREEN + version(0))
    client = rig.start(env={"PYTHONPATH": str(rig.folder / "libs")})
    for number in (1, 2):
        rig.file("app.py", head + PRELUDE + GREEN + version(number))
        rig.deploy()
        rig.noted("closed", number)
        calls = [client.start("app.meet", {"count": 6 * number}) for _ in range(6)]
        assert [call.result() for call in calls] == [number] * 6
        assert client.call("app.coroutine") == 2 * number
        assert client.call("app.spawns") == [number, number]
    until(lambda: len(rig.titled("worker")) == 1)
    rig.open("tick")
    rig.noted("ticked")
    rig.stop()
    assert not rig.log("drain_budget_exceeded")
