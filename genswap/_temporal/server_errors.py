"""Says what a failed request to Temporal's server means, and what to do about it."""

from __future__ import annotations

from temporalio.client import Client
from temporalio.service import RPCError, RPCStatusCode

from ..protocol import errors
from ..protocol.errors import GenswapError


def explain(error: RPCError, client: Client, sent: bool = False) -> GenswapError:
    """`sent` says that the request was about a call, which may be running."""
    address = client.service_client.config.target_host
    said = f"Temporal at {address} says: {error.message.rstrip('.')}."
    match error.status:
        case RPCStatusCode.NOT_FOUND if error.message.lower().startswith("namespace"):
            return errors.NotFoundError(
                f"Temporal at {address} has no namespace {client.namespace!r}.",
                "Name the right one, for a bridge in $TEMPORAL_NAMESPACE, or create it.",
            )
        case RPCStatusCode.NOT_FOUND:
            return errors.NotFoundError(said, "The call was deleted there. Make it again.")
        case RPCStatusCode.UNAUTHENTICATED | RPCStatusCode.PERMISSION_DENIED:
            return errors.UnauthorizedError(said, "Check the API key or the TLS certificate.")
        case RPCStatusCode.RESOURCE_EXHAUSTED:
            return errors.OverloadedError(said, "Slow down, or raise the namespace's limits.")
        case RPCStatusCode.INVALID_ARGUMENT:
            return errors.BadRequestError(said, "Correct the call.")
    return unreachable(address, error.message, sent)


def unreachable(address: str, cause: str, sent: bool = False) -> GenswapError:
    """This has the code of an absent supervisor, which is what Temporal is to a fleet's caller."""
    remedy = "See that the server runs, and check its address and the settings for TLS."
    if sent:
        remedy += " The call may still run, and one with the same `key` finds it again."
    return errors.SupervisorUnavailableError(
        f"Temporal cannot be reached at {address}: {cause.rstrip('.')}.", remedy, {"sent": sent}
    )
