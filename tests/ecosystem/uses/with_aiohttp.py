import os

import aiohttp


async def use():
    async with aiohttp.ClientSession() as session:
        response = await session.get(f"{os.environ['MOCK_URL']}/aiohttp", params={"q": "é"})
        return {"status": response.status, "body": await response.json()}
