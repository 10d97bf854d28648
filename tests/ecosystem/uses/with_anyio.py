import contextvars

import anyio
import anyio.to_thread

region = contextvars.ContextVar("region")
region.set("north")


async def use():
    send, receive = anyio.create_memory_object_stream(2)

    async def fetch():
        await send.send(await anyio.to_thread.run_sync(region.get))

    async with anyio.create_task_group() as group:
        group.start_soon(fetch)
    done = await anyio.run_process(["echo", "child"])
    return {"region": await receive.receive(), "child": done.stdout.decode()}
