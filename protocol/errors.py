"""The errors of the contract: one class per code, each with a default remedy."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any, ClassVar

BY_CODE: dict[str, type[GenswapError]] = {}


class GenswapError(Exception):
    """Base of every error that genswap raises.

    `code` is for programs, `message` says what happened, `remedy` says what to do next, and
    `details` holds the fields that belong to the code.
    """

    code: str = "INTERNAL"
    _remedy: ClassVar[str] = "This is a fault in genswap. `genswap logs` has the traceback."

    def __init__(
        self, message: str, remedy: str | None = None, details: dict[str, Any] | None = None
    ) -> None:
        super().__init__(message)
        self.message = message
        self.remedy = remedy or self._remedy
        self.details = details or {}

    def __init_subclass__(cls) -> None:
        BY_CODE.setdefault(cls.code, cls)

    def __str__(self) -> str:
        return f"{self.code}: {self.message} {self.remedy}"


class PluginBundleStaleError(GenswapError):
    """The request's generation (`loaded`) is not the live one (`deployed`)."""

    code = "PLUGIN_BUNDLE_STALE"
    _remedy = "Restart the host, or re-pin it to the live generation."


class BundleInvalidError(GenswapError):
    """The folder at `path` is not a bundle that can be deployed."""

    code = "BUNDLE_INVALID"
    _remedy = "Correct the bundle and deploy again."


class DeployFailedError(GenswapError):
    """`plugin` failed in `phase`, and the generation `serving` is still live."""

    code = "DEPLOY_FAILED"
    _remedy = "Fix the plugin and deploy again."


class NotFoundError(GenswapError):
    """There is no such tool, job, session or generation."""

    code = "NOT_FOUND"
    _remedy = "Check the name."


class InvalidArgumentsError(GenswapError):
    """The arguments do not fit the tool's signature."""

    code = "INVALID_ARGUMENTS"
    _remedy = "`genswap tools` shows each tool's parameters."


class PluginError(GenswapError):
    """The handler raised, or returned what cannot be sent."""

    code = "PLUGIN_ERROR"
    _remedy = "The traceback in the details shows where the plugin failed."


class ToolError(PluginError):
    """Raise this in a handler for a failure that is expected, and so is no bug.

    The caller catches a `ToolError` with the same `message`, `kind` and `data`. `kind` is a word of
    your own for programs to tell failures apart by, and `data` is any value that can be sent.
    """

    _remedy = "The tool reported this on purpose, so see what it asks for."
    kind: str = "error"
    data: Any = None

    def __init__(self, message: str, *, kind: str | None = None, data: Any = None) -> None:
        super().__init__(message)
        # A subclass may give either as an attribute of its own.
        self.kind = self.kind if kind is None else kind
        self.data = self.data if data is None else data

    def __str__(self) -> str:
        return f"{self.code}: {self.message} (kind: {self.kind})"


class WorkerCrashedError(GenswapError):
    """The worker died. The call may or may not have had its effect."""

    code = "WORKER_CRASHED"
    _remedy = (
        "Check whether the call had its effect before you repeat it. "
        "`genswap logs` has the worker's last output."
    )


class PluginUnavailableError(GenswapError):
    """The plugin has no worker just now. The call did not run."""

    code = "PLUGIN_UNAVAILABLE"
    _remedy = "Try again shortly, or deploy a fix. `genswap logs` shows why the worker stopped."


class OverloadedError(GenswapError):
    """A queue is full. The call did not run."""

    code = "OVERLOADED"
    _remedy = "Read the replies that are waiting, and keep fewer requests in flight."


class TooLargeError(GenswapError):
    """A value is over the wire's limits. The call did not run."""

    code = "TOO_LARGE"
    _remedy = "Send less at a time, or put the data in a file and send its path."


class DeadlockError(GenswapError):
    """A nested call would have waited for its own caller. It did not run."""

    code = "DEADLOCK"
    _remedy = "Call the function directly, or raise the plugin's `threads` above 1."


class CallTimeoutError(GenswapError):
    """The call's deadline passed."""

    code = "TIMEOUT"
    _remedy = "Raise the time-out, or make the handler return sooner."


class AbortedError(GenswapError):
    """The call's retries are used up."""

    code = "ABORTED"
    _remedy = "Try again later, or give the tool more `retries`."


class CallCancelledError(GenswapError):
    """The call was cancelled."""

    code = "CANCELLED"
    _remedy = "Start a new call if the work is still wanted."


class DeclinedError(GenswapError):
    """The user answered an ask with no."""

    code = "DECLINED"
    _remedy = "Start a new call and allow the ask if the work is still wanted."


class DeniedError(GenswapError):
    """A `before_call` hook, or the caller's sandbox, refused the call."""

    code = "DENIED"
    _remedy = "Change the call, or the rule of the plugin that denied it."


class CallInterruptedError(GenswapError):
    """A swap, shutdown or restart (`reason`) cut a plain call short."""

    code = "INTERRUPTED"
    _remedy = "Call again, or start long work with durable=True so that it resumes."


class SupervisorUnavailableError(GenswapError):
    """The supervisor is absent or died. `sent` says whether the request may have run."""

    code = "SUPERVISOR_UNAVAILABLE"
    _remedy = "Start one with `genswap run BUNDLE`, or name the right state folder or endpoint."


class BadRequestError(GenswapError):
    """The request is malformed, or makes no sense in the present state."""

    code = "BAD_REQUEST"
    _remedy = "Correct the request. The manual's page on the wire gives each op's form."


class UnauthorizedError(GenswapError):
    """The keys do not allow this request."""

    code = "UNAUTHORIZED"
    _remedy = "Check the server key, and that the supervisor's key folder lists your key."


class StorageFailedError(GenswapError):
    """The state folder could not be used. Nothing has changed."""

    code = "STORAGE_FAILED"
    _remedy = "Check the state folder's free space and permissions, then try again."


def to_wire(error: GenswapError) -> dict[str, Any]:
    return {
        "code": error.code,
        "message": error.message,
        "remedy": error.remedy,
        "details": error.details,
    }


def from_wire(fields: dict[str, Any]) -> GenswapError:
    details, error_type = fields["details"], BY_CODE.get(fields["code"], GenswapError)
    if error_type is PluginError and "kind" in details:
        expected = ToolError(fields["message"], kind=details["kind"], data=details.get("data"))
        expected.remedy, expected.details = fields["remedy"], details
        return expected
    error = error_type(fields["message"], fields["remedy"], details)
    error.code = fields["code"]  # A newer supervisor may know codes that we do not.
    return error


def amended(error: GenswapError, /, **details: object) -> GenswapError:
    """A copy of `error` with more details."""
    return from_wire({**to_wire(error), "details": {**error.details, **details}})


def near_matches(word: str, choices: Iterable[str]) -> list[str]:
    import difflib  # Only error paths need it, and the command's start-up time counts.

    return difflib.get_close_matches(word[:200], list(choices), n=3)


def did_you_mean(word: str, choices: Iterable[str]) -> str:
    """A sentence with a leading space that names the near matches, or nothing."""
    near = near_matches(word, choices)
    return f" Did you mean {' or '.join(map(repr, near))}?" if near else ""
