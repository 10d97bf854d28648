"""The fleet's peer: the least that Temporal needs, with no sandbox and nothing of genswap."""

import asyncio
import signal
import sys
from datetime import timedelta

from temporalio import activity, workflow
from temporalio.client import Client
from temporalio.worker import Worker


@activity.defn
async def version() -> int:
    return int(sys.argv[2])


@workflow.defn(name="plain", sandboxed=False)
class Plain:
    @workflow.run
    async def run(self) -> int:
        return await workflow.execute_activity(version, start_to_close_timeout=timedelta(minutes=1))


async def main():
    stop = asyncio.Event()
    asyncio.get_running_loop().add_signal_handler(signal.SIGTERM, stop.set)
    client = await Client.connect(sys.argv[1])
    async with Worker(client, task_queue="plain", workflows=[Plain], activities=[version]):
        await stop.wait()


if __name__ == "__main__":
    asyncio.run(main())
