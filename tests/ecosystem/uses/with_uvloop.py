import asyncio

import uvloop

asyncio.set_event_loop_policy(uvloop.EventLoopPolicy())


async def use():
    child = await asyncio.create_subprocess_exec("echo", "child", stdout=asyncio.subprocess.PIPE)
    said, _ = await child.communicate()
    return {"loop": type(asyncio.get_running_loop()).__module__, "said": said.decode()}
