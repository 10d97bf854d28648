"""The one actor of a chaos run that deploys. So it knows what became of each candidate."""

import contextlib
import itertools
import time

import chaos_bundle
import chaos_features
from chaos_callers import held, perform, single, steady_stream
from ledger import RETIRE_AFTER

import genswap
from genswap import Client


class Deployer:
    __name__ = "deployer"

    def __init__(self, has_everything):
        self.versions, self.surroundings = itertools.count(1), itertools.count(1)
        self.edition = 0
        self.weights = {
            (self.deploy,): 90,
            (self.deploy_broken,): 20,
            (self.roll_back,): 20,
            (self.roll_back_warm, 0.5): 19,
            (self.roll_back_warm, 60): 1,
            (self.trial, self.promote): 8,
            (self.trial, self.discard): 4,
            (self.trial, self.deploy): 2,
            (self.trial, self.roll_back): 1,
            (self.trial, self.kill): 1,
            (self.trial, self.stop): 0.5,
        }
        if has_everything:
            moves = {
                self.deploy_edition: 10,
                self.change_surroundings: 3,
                self.deploy_on_probation: 3,
            }
            self.weights |= {(move,): weight for move, weight in moves.items()}
        self.owed = list(self.weights)  # Each move is first made once, so a short run has them all.

    def __call__(self, storm, dice, client):
        self.storm, self.dice, self.client = storm, dice, client
        storm.over.wait(dice.uniform(0, 0.02))
        if storm.is_in_overtime and not self.owed:
            self.owed = list(self.weights)
        (move,) = self.owed[:1] or dice.choices(list(self.weights), list(self.weights.values()))
        # A kill can fail a deploy, and a restart leaves no candidate and no generation to hold.
        with contextlib.suppress(
            genswap.DeployFailedError, genswap.NotFoundError, genswap.PluginBundleStaleError
        ):
            move[0](*move[1:])
        if move in self.owed:
            self.owed.remove(move)

    def deploy(self, probation=None, **options):
        folder = self.storm.rig.folder / "next"
        chaos_bundle.write(
            self.storm, folder, next(self.versions), self.dice, edition=self.edition, **options
        )
        self.swap(self.client.deploy, folder, probation=probation)

    def deploy_edition(self):
        self.edition += 1
        self.deploy()

    def deploy_on_probation(self):
        self.deploy(probation=0.1)
        self.storm.book.append(("probation",))

    def change_surroundings(self):
        """The bundle stays the same, so nothing else can be the reason for fresh workers."""
        self.deploy()
        number = next(self.surroundings)
        chaos_features.write_surroundings(self.storm.rig, number)
        self.client.deploy(self.storm.rig.folder / "next")
        self.storm.book.append(("surroundings", number, time.monotonic()))

    def deploy_broken(self):
        self.deploy(sound=False)

    def roll_back(self):
        return self.swap(self.client.rollback)

    def roll_back_warm(self, keep_warm):
        """The old generation may still be draining or, if it is kept for long, is surely idle."""
        self.deploy(keep_warm=keep_warm)
        self.storm.over.wait(self.dice.uniform(0, 0.1))
        if keep_warm > RETIRE_AFTER:
            self.storm.wait_for(lambda: not self.client.status().draining, keep_warm, 0.05)
        status = self.client.status()
        idle = {each.generation for each in status.warm}
        idle -= {each.generation for each in status.draining}
        receipt, request = self.roll_back(), single(self.storm)
        if receipt.generation in idle and not receipt.started:
            self.storm.book.append(("warm rollback", request.tag))
        perform(self.storm, self.client, request)

    def trial(self, end):
        """A turn on the candidate outlasts its `end`, after which new requests try to reach it."""
        storm = self.storm
        if storm.has_everything:
            self.deploy()  # After a rollback, the candidate would change the exclusive plugin.
        receipt = self.deploy_candidate(in_bundle=end in (self.kill, self.stop))
        self.candidate = receipt.generation
        with Client(storm.rig.state, generation=self.candidate) as pinned:
            perform(storm, pinned, single(storm), is_pinned=True)
            self.set_share(1)
            # A pinned client's turn would be refused as soon as the candidate is discarded.
            with held(storm, self.client) as (turn, tag):
                perform(storm, turn, steady_stream(storm, 5), turn=tag)
                self.set_share(self.dice.choice([0, 0.5, 0.8]))
                storm.over.wait(self.dice.uniform(0, 0.08))
                end()
                perform(storm, turn, steady_stream(storm, 5), turn=tag)
                perform(storm, pinned, single(storm), is_pinned=True)
                with held(storm, self.client) as (later, later_tag):
                    perform(storm, later, single(storm), turn=later_tag)

    def set_share(self, share):
        self.client.promote(canary=share, expect=self.candidate)
        self.storm.book.append(("share",))

    def deploy_candidate(self, in_bundle):
        """One that lies in the BUNDLE of `genswap run` is there to tempt every later start."""
        storm, version, share = self.storm, next(self.versions), self.dice.choice([0, 0.3, 1])
        folder = storm.rig.bundle if in_bundle else storm.rig.folder / "next"
        # A supervisor that started meanwhile would read half of the bundle.
        with storm.calm() if in_bundle else contextlib.nullcontext():
            chaos_bundle.write(storm, folder, version, self.dice, replicas=2, edition=self.edition)
            receipt = self.client.deploy(folder, canary=share)
            storm.book.append(("candidate", receipt.generation, version, time.monotonic()))
        return receipt

    def promote(self):
        self.storm.book.append(("promoting", self.candidate, time.monotonic()))
        self.swap(self.client.promote, expect=self.candidate)

    def discard(self):
        self.client.discard(expect=self.candidate)
        self.storm.book.append(("discarded", time.monotonic()))

    def kill(self):
        self.restart(self.storm.kill)
        self.storm.done.update(["kills", "supervisor kills"])

    def stop(self):
        self.restart(self.storm.stop)

    def restart(self, end):
        with self.storm.calm():
            end()
            self.storm.start()
            self.storm.await_start()

    def swap(self, order, *arguments, **options):
        began, receipt = time.monotonic(), order(*arguments, **options)
        if receipt.changed:
            self.storm.book.append(("deployed", receipt.generation, began, time.monotonic()))
            self.storm.done["swaps"] += 1
        return receipt
