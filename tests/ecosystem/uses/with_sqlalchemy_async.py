from sqlalchemy import text
from sqlalchemy.ext.asyncio import create_async_engine

engine = create_async_engine("sqlite+aiosqlite://")


async def use():
    async with engine.connect() as connection:
        answer = await connection.scalar(text("SELECT 6 * 7"))
    await engine.dispose()
    return {"answer": answer}
