"""The activity `genswap.check`: decides whether no machine at all serves a stamp.

It is asked after a call has lain in its generation's queue for a while. That is no proof, since
the server or that queue's bridges may have been behind. So each of those is ruled out first.
"""

from __future__ import annotations

from temporalio import activity
from temporalio.api.enums.v1 import TaskQueueType
from temporalio.api.taskqueue.v1 import TaskQueue
from temporalio.api.workflowservice.v1 import DescribeTaskQueueRequest

from ..._client.asynchronous import AsyncClient
from ...protocol import errors
from ...protocol.results import Status
from .. import contract
from ..contract import Check


def served(status: Status) -> list[str]:
    """The stamps that a supervisor takes."""
    candidate = status.candidate and status.candidate.generation
    return [each for each in (status.generation, candidate) if each]


async def check(supervisor: AsyncClient, queue: str, asked: Check) -> None:
    """Raises if it is stale. Otherwise the call goes to that generation's queue again."""
    info, stamp = activity.info(), asked.generation
    lately = min(asked.seconds / 2, 1.5)
    try:
        status = await supervisor.status()
    except errors.SupervisorUnavailableError:
        return
    # If this check has itself been slow to arrive, the call may have lain there for the same cause.
    lag = (info.started_time - info.current_attempt_scheduled_time).total_seconds()
    if status.generation is None or stamp in served(status) or lag > lately:
        return
    if await _was_polled(contract.queue_of(queue, stamp), since=asked.until - lately):
        return
    raise errors.PluginBundleStaleError(
        f"The call is for generation {stamp}, but no machine on the queue {queue!r} serves it. "
        f"{activity.client().identity} has {status.generation} live.",
        f"Deploy {stamp} with `genswap deploy`, or restart the caller to stamp its calls with "
        f"{status.generation}. `genswap status` shows what each machine serves.",
        {"loaded": stamp, "deployed": status.generation},
    )


async def _was_polled(queue: str, since: float) -> bool:
    """By a bridge that is working off a backlog, or by one that has come to serve the stamp since.

    The server lists a poller for minutes after it has gone, so only a recent poll counts.
    """
    client = activity.client()
    request = DescribeTaskQueueRequest(
        namespace=client.namespace,
        task_queue=TaskQueue(name=queue),
        task_queue_type=TaskQueueType.TASK_QUEUE_TYPE_ACTIVITY,
    )
    described = await client.workflow_service.describe_task_queue(request, retry=True)
    return any(each.last_access_time.ToMilliseconds() / 1000 > since for each in described.pollers)
