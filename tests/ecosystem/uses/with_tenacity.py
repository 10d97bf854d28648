import tenacity

tries = []


@tenacity.retry(stop=tenacity.stop_after_attempt(3))
async def use():
    tries.append(1)
    if len(tries) < 3:
        raise OSError("not yet")
    return {"tries": len(tries)}
