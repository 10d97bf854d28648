"""Workflows as a user writes them. They run in Temporal's sandbox, which imports this file."""

import asyncio

from temporalio import workflow
from temporalio.exceptions import ApplicationError

from genswap.temporal import call_tool


@workflow.defn
class Agent:
    """Makes its calls at once. A question waits for the signal `answer`."""

    def __init__(self):
        self._questions, self._withdrawn, self._answers = [], [], {}

    @workflow.run
    async def run(self, calls: list[dict]) -> list:
        return await asyncio.gather(*map(self._make, calls))

    @workflow.signal
    def answer(self, question, answer):
        self._answers[question] = answer

    @workflow.query
    def questions(self) -> list:
        return self._questions

    @workflow.query
    def withdrawn(self) -> list:
        return self._withdrawn

    async def _make(self, options):
        catches, asks = options.pop("catches", False), options.pop("asks", False)
        try:
            return await call_tool(**options, on_ask=self._ask if asks else None)
        except ApplicationError as error:
            if not catches:
                raise
            return {"type": error.type, "details": list(error.details)}

    async def _ask(self, question):
        self._questions.append(question)
        try:
            await workflow.wait_condition(lambda: question in self._answers)
        except asyncio.CancelledError:
            self._withdrawn.append(question)
            raise
        if self._answers[question] == "raise":
            raise ApplicationError("The approver is away.", type="Away")
        return self._answers[question]
