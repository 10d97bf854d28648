"""Call tools on a fleet of machines, through Temporal. It needs the extra `temporal`.

`call_tool` is for a workflow, and `call` for a plain program. `genswap temporal` serves both.
"""

try:
    from temporalio import workflow
except ModuleNotFoundError as error:
    error.add_note("genswap.temporal needs temporalio, which the extra `temporal` installs.")
    raise

# A workflow's sandbox imports this file again for each run. What it passes through is loaded once.
with workflow.unsafe.imports_passed_through():
    from genswap._temporal.calling import call
    from genswap._temporal.workflows import call_tool

__all__ = ["call", "call_tool"]
