"""Adds all that sends a call to another generation than the live one: holds, canaries and pins."""

from hypothesis import strategies as st
from hypothesis.stateful import invariant, rule
from simulation import revisions

from genswap.protocol.errors import GenswapError
from genswap.supervisor.model.states import Phase

from .swapping import Swapping, any_one, bundles, pick, tools

shares = st.sampled_from([0, 0.5, 0.5, 1])
pins = st.sampled_from([None, None, "live", "candidate", "earlier"])


class Routing(Swapping):
    def __init__(self):
        super().__init__()
        self.tried = []  # Each generation that has been the candidate.
        self.discarded = {}  # Each with the IDs of the calls and holds that there were by then.
        self.sides = {}  # By candidate, share and session, where its calls go.
        self.went_live = set()

    def forget_clients(self):
        super().forget_clients()
        self.holds = {}  # The generation of each, whether or not it has been released.

    @property
    def routing(self):
        return self.world.core.routing

    # Canaries.

    @rule(
        bundle=bundles,
        share=shares,
        probation=st.sampled_from([0, 0, 3]),
        luck=st.integers(0, 7),
        settles=st.booleans(),
    )
    def deploy_a_canary(self, bundle, share, probation, luck, settles):
        if luck and self.routing.live:  # Otherwise most would be refused for their `x`.
            ours = [word for word in bundle.split() if word[0] != "x"]
            bundle = " ".join(ours + [it for it in self.routing.live.id.split() if it[0] == "x"])
        answer = self.world.deploy(bundle, canary=share, probation=probation, force=luck == 7)
        self.deploys.append(answer)
        answer.then(lambda _: self.check_receipt(answer))
        if settles:
            self.world.settle()

    def check_receipt(self, answer):
        if self.world.is_alive and answer.error is None:
            routing, receipt = self.routing, answer.value
            serving = routing.live_id if receipt.canary is None else routing.candidate_id
            assert serving == receipt.generation

    @rule(share=shares)
    def share_changes(self, share):
        if self.routing.candidate and not self.routing.stopping:
            self.world.core.deployer.canary.set_share(None, share)

    @rule(settles=st.booleans())
    def promote(self, settles):
        if candidate := self.routing.candidate:
            answer = self.world.promote()
            self.track(answer, 0)
            answer.then(lambda _: self.check_promotion(answer, candidate.generation))
            if settles:
                self.world.settle()

    def check_promotion(self, answer, generation):
        if self.world.is_alive and answer.error is None:
            assert self.routing.live is generation and generation not in self.discarded

    @rule()
    def discard(self):
        if self.routing.candidate:
            answer = self.world.discard()
            answer.then(lambda _: answer.error or self.check_discard())

    def check_discard(self):
        assert self.routing.candidate is None and self.tried[-1] in self.discarded

    def note_record(self, record):
        super().note_record(record)
        if record["event"] == "candidate_ready":
            self.tried.append(self.routing.candidate.generation)
        elif record["event"] == "candidate_discarded":
            self.discarded[self.tried[-1]] = {*self.world.core.calls.open, *self.routing.holds}
        elif record["event"] == "generation_live":
            self.went_live.add(self.routing.live)
            assert self.routing.live not in self.discarded

    # Holds and pins.

    def pin(self, kind):
        earlier = self.tried[-1].id if self.tried else None
        ids = {"live": self.routing.live_id, "candidate": self.routing.candidate_id}
        return {**ids, "earlier": earlier}.get(kind)

    def session(self, index):
        return pick([None, *self.world.core.sessions.open], index)

    @rule(pin=pins, index=any_one)
    def client_holds(self, pin, index):
        id, pinned, session = next(self.world.ids), self.pin(pin), self.session(index)
        try:
            generation = self.holds[id] = self.routing.hold(id, pinned, session)
        except GenswapError:
            return
        assert pinned in (None, generation.id)
        self.check_side(generation, pinned, session)

    @rule(index=any_one)
    def client_releases(self, index):
        if id := pick(self.routing.holds, index):
            self.routing.release(id)

    @rule(tool=tools, index=any_one)
    def held_call(self, tool, index):
        if id := pick(self.holds, index):
            self.submit(tool, hold=id)

    @rule(tool=tools, pin=pins, index=any_one)
    def pinned_call(self, tool, pin, index):
        self.submit(tool, pinned=self.pin(pin), session=self.session(index))

    def submit(self, tool, **fields):
        candidate, call = self.routing.candidate, super().submit(tool, **fields)
        if call and call.generation and call.hold is None:
            if call.pinned or not candidate or candidate.generation.has_tool(tool):
                self.check_side(call.generation, call.pinned, call.session)
            else:
                assert call.generation is self.routing.live
        return call

    def check_side(self, generation, pinned, session):
        live, candidate = self.routing.live, self.routing.candidate
        assert generation is live or generation is candidate.generation
        if candidate and not (pinned or self.routing.sessions.get(session)):
            assert candidate.share != (1 if generation is live else 0)
            if session is not None:
                first = self.sides.setdefault((candidate, candidate.share, session), generation)
                assert generation is first, "a session has changed sides"

    def check_run(self, worker, run):
        super().check_run(worker, run)
        root = self.call_of(worker, run).root
        generation = root.generation
        assert root.pinned in (None, run.generation)
        if root.hold is not None:
            assert generation is self.holds[root.hold], "a held call ran in another generation"
            assert worker.seat.spec.revision in revisions(generation.id)
        if generation in self.discarded:
            assert {root.id, root.hold} & self.discarded[generation], "it reached a discarded one"
        if root.job is not None:
            assert generation is self.routing.live or generation in self.went_live

    @invariant()
    def there_is_at_most_one_candidate(self):
        routing = self.routing
        on_trial = [each for each in routing.generations if each.phase is Phase.CANDIDATE]
        assert on_trial == ([routing.candidate.generation] if routing.candidate else [])

    def unblock(self):
        super().unblock()
        for id in list(self.routing.holds):
            self.routing.release(id)
        if self.routing.candidate:
            self.world.discard()
