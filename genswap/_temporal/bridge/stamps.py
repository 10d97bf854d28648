"""The activity `genswap.check`: decides whether no machine at all serves a stamp.

It is asked after a call has lain in its generation's queue for a while. That is no proof, since
the server or that queue's bridges may have been behind. So each of those is ruled out first.
"""

from __future__ import annotations

from datetime import UTC, timedelta

from temporalio import activity
from temporalio.api.enums.v1 import TaskQueueType
from temporalio.api.taskqueue.v1 import TaskQueue
from temporalio.api.workflowservice.v1 import DescribeTaskQueueRequest

from ..._client.asynchronous import AsyncClient
from ...protocol import errors
from ...protocol.results import Status
from .. import contract

_LATELY = timedelta(seconds=1.5)


def served(status: Status) -> list[str]:
    """The stamps that a supervisor takes."""
    candidate = status.candidate and status.candidate.generation
    return [each for each in (status.generation, candidate) if each]


async def check(supervisor: AsyncClient, queue: str, stamp: str) -> None:
    """Raises if it is stale. Otherwise the call goes to that generation's queue again."""
    info = activity.info()
    try:
        status = await supervisor.status()
    except errors.SupervisorUnavailableError:
        return
    is_server_behind = info.started_time - info.current_attempt_scheduled_time > _LATELY
    if stamp in served(status) or is_server_behind or await _is_being_worked_off(queue, stamp):
        return
    raise errors.PluginBundleStaleError(
        f"The call is for generation {stamp}, but no machine on the queue {queue!r} serves it. "
        f"{activity.client().identity} has {status.generation} live.",
        f"Deploy {stamp} with `genswap deploy`, or restart the caller to stamp its calls with "
        f"{status.generation}. `genswap status` shows what each machine serves.",
        {"loaded": stamp, "deployed": status.generation},
    )


async def _is_being_worked_off(queue: str, stamp: str) -> bool:
    """The server lists a poller for minutes after it has gone, so only a recent poll counts."""
    client, since = activity.client(), activity.info().started_time - _LATELY
    request = DescribeTaskQueueRequest(
        namespace=client.namespace,
        task_queue=TaskQueue(name=contract.queue_of(queue, stamp)),
        task_queue_type=TaskQueueType.TASK_QUEUE_TYPE_ACTIVITY,
    )
    described = await client.workflow_service.describe_task_queue(request, retry=True)
    return any(each.last_access_time.ToDatetime(UTC) > since for each in described.pollers)
