"""The error of a deploy that fails before a plugin has a process."""

from __future__ import annotations

from ...protocol.bundle.reader import PluginSpec
from ...protocol.errors import DeployFailedError


def failure(
    spec: PluginSpec, cause: str, remedy: str, output: str = "", phase: str = "environment"
) -> DeployFailedError:
    details = {"plugin": spec.name, "phase": phase, "traceback": output}
    return DeployFailedError(f"{spec.name} failed in {phase}: {cause}", remedy, details)
