import trio


async def gather():
    found = []
    async with trio.open_nursery() as nursery:
        for number in range(3):
            nursery.start_soon(trio.to_thread.run_sync, found.append, number)
    return sorted(found)


def use():
    return {"found": trio.run(gather)}
