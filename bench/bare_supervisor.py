"""`genswap`, with the call machine cut down to what a swap alone needs.

It keeps the generation's leases, the queue, the slots and the time-outs. It has no retry,
ask, job, hook or stop, and so shows what those cost a plain call.
"""

from genswap._cli import main
from genswap.protocol.outcomes import completed
from genswap.supervisor.calls.machine import Calls


def submit(self, call, delay=0):
    call.lease = self._routing.lease(call)
    call.generation = call.lease.generation
    seat, call.handler = call.generation.find(call.name)
    self.dispatcher.enqueue(call, seat, call.handler)


def returned(self, call, payload):
    call.outcome = completed(payload)
    call.on_end(call)
    call.lease.release()


if __name__ == "__main__":
    Calls.submit, Calls.returned = submit, returned
    main()
