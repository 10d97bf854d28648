import os

import httpx

client = httpx.AsyncClient(base_url=os.environ["MOCK_URL"])


async def use():
    return {"bodies": [(await client.get(path)).json() for path in ("/a", "/b")]}
