"""A generation that serves beside the live one, and which requests fall to its share."""

from __future__ import annotations

import hashlib

from ...protocol.results import CandidateStatus
from .generation import Generation

# Steps of the golden ratio cover the range from 0 to 1 evenly, and fall in with no rhythm of a
# caller's. If every second call were taken, the candidate might never see one of two tools.
_STEP = (5**0.5 - 1) / 2


class Candidate:
    def __init__(self, generation: Generation, share: float) -> None:
        self.generation = generation
        self.share = share
        self.calls = self.failures = 0  # These count top-level calls, as they end.
        self._draw = 0.0

    def takes(self, session: str | None) -> bool:
        """Whether a new request is for the candidate.

        A session always draws the same number, so only a change of the share can move it.
        """
        if session is None:
            self._draw = (self._draw + _STEP) % 1
            return self._draw < self.share
        digest = hashlib.blake2s(f"{self.generation.id} {session}".encode(), digest_size=4).digest()
        return int.from_bytes(digest) / 2**32 < self.share

    def status(self) -> CandidateStatus:
        return CandidateStatus(self.generation.id, self.share, self.calls, self.failures)
