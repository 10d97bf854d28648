import httpx
from fastapi import FastAPI
from pydantic import BaseModel

app = FastAPI()


class Order(BaseModel):
    count: int


@app.post("/orders")
def order(order: Order) -> int:
    return order.count * 2


async def use():
    async with httpx.AsyncClient(transport=httpx.ASGITransport(app), base_url="http://app") as it:
        good, bad = [await it.post("/orders", json={"count": each}) for each in (2, "x")]
    return {"good": good.json(), "bad": bad.status_code}
