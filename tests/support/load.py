"""Callers that never pause and never retry."""

import threading

from rig import until

from genswap import Client, GenswapError


class Load:
    def __init__(self, state, tool, callers=2):
        self.replies = [[] for _ in range(callers)]
        self.failures = []
        self._over = False
        self._threads = [
            threading.Thread(target=self._run, args=(state, tool, each)) for each in self.replies
        ]

    def __enter__(self):
        for thread in self._threads:
            thread.start()
        until(lambda: all(self.replies))
        return self

    def __exit__(self, *exception):
        self._over = True
        for thread in self._threads:
            thread.join()

    def _run(self, state, tool, replies):
        with Client(state) as client:
            while not self._over:
                try:
                    replies.append(client.call(tool))
                except GenswapError as error:
                    self.failures.append(error)
