"""The errors of a deploy that fails before any of a plugin's code can run."""

from __future__ import annotations

from ...protocol.bundle.reader import PluginSpec
from ...protocol.errors import DeployFailedError
from ...protocol.messages import StartFailed
from ...protocol.processes import signs
from ...protocol.system.shortages import shortage_in
from .booting import Upgraded


def failure(
    spec: PluginSpec, cause: str, remedy: str, output: str = "", phase: str = "environment"
) -> DeployFailedError:
    details = {"plugin": spec.name, "phase": phase, "traceback": output}
    return DeployFailedError(f"{spec.name} failed in {phase}: {cause}", remedy, details)


def not_started(spec: PluginSpec, error: OSError) -> StartFailed:
    """Why no process could be started for a worker."""
    if isinstance(error, Upgraded):
        return StartFailed("start", error.cause, "", error.remedy)
    if shortage := shortage_in(str(error)):
        return StartFailed("start", f"{shortage.cause} ({error.strerror})", "", shortage.remedy)
    remedy = _name_an_interpreter(spec) if spec.config.python else None
    return StartFailed("environment", f"No process can be started: {error}", "", remedy)


def exited_before_hello(spec: PluginSpec, code: int, last_words: str) -> StartFailed | None:
    """None if there is no more to say than how the process ended."""
    if shortage := shortage_in(last_words):
        return StartFailed("start", shortage.cause, "", shortage.remedy)
    # After `UNUSABLE` the last words are our own, and give the cause.
    if not spec.config.python or code < 0 or code == signs.UNUSABLE:
        return None
    cause = f"`python` names {spec.config.python}, which exited with code {code} and ran no worker"
    remedy = _name_an_interpreter(spec)
    if spec.config.sandbox is not None:
        remedy += f" A wrapper needs `read` and `run` for all it does, in {spec.sandbox_place}."
    return StartFailed("environment", cause, last_words, remedy)


def _name_an_interpreter(spec: PluginSpec) -> str:
    return (
        f"Set `python` in [plugins.{spec.name}] to an interpreter or a virtual environment, "
        "of Python 3.11 or later."
    )
