"""Gathers what a diagnosis needs, and the evidence that goes with it."""

import dataclasses
from collections.abc import Collection, Sequence

from everstep.service.controller.fleet import Fleet
from everstep.service.controller.generation import Generation
from everstep.service.controller.link_survey import LinkSurvey
from everstep.service.controller.runtime import Clock
from everstep.service.domain.events import Cause
from everstep.service.health.collectives import blamed, bytes_per_second
from everstep.service.health.diagnosis import Diagnosis, diagnose
from everstep.service.health.limits import for_gpu_network, for_own_code, learn_limits
from everstep.service.health.links import COLLECTIVES, LinkVerdict, judge_links
from everstep.service.planner.hardware import Node
from everstep.service.planner.search import Plan

_MAX_STACKS = 64
_MAX_LINKS = 64
_POLL_SECONDS = 1  # an answer that comes sooner than this after an error may have been sent before it


class Monitor:
    def __init__(self, fleet: Fleet, clock: Clock, hang_timeout_seconds: float | None) -> None:
        self._fleet = fleet
        self.hang_timeout_seconds = hang_timeout_seconds
        self._slowest_start_seconds: float | None = None
        self._slowest_first_step: tuple[Plan | None, float] = None, 0
        self.links = LinkSurvey(fleet, clock)

    def diagnose(self, generation: Generation) -> Diagnosis | None:
        self._note_start(generation.start_seconds)
        first_step_seconds = self._note_first_step(generation, generation.first_step_seconds)
        first_step = generation.source.step + 1
        limits = learn_limits(
            self.hang_timeout_seconds,
            first_step,
            generation.step_seconds,
            self._slowest_start_seconds,
            first_step_seconds or None,
        )
        if generation.runs_own_code:
            limits = for_own_code(limits, self.hang_timeout_seconds)
        if self.hang_timeout_seconds is None and generation.node_ids[1:] and generation.plan.nodes[0].gpu_memory_bytes:
            limits = for_gpu_network(limits)
        error_at = generation.first_error_at
        all_heard = error_at is not None and self._fleet.heard_since(generation.node_ids, error_at + _POLL_SECONDS)
        found = diagnose(generation.signals(self._fleet.progress(generation.number), all_heard), limits)
        return found or self._find_crawl(generation)

    def investigate(self, generation: Generation, diagnosis: Diagnosis) -> Diagnosis:
        """Adds the ranks' stacks to the diagnosis of a stall. Call it while the trainers still exist."""
        if diagnosis.cause not in (Cause.HANG, Cause.NETWORK):
            return diagnosis
        # It may only have been slow, so the next start gets longer.
        if generation.start_seconds is None and self._slowest_start_seconds:
            self._note_start(diagnosis.unnoticed_seconds / 2)
        if generation.start_seconds is None and self._note_first_step(generation, 0):
            self._note_first_step(generation, diagnosis.unnoticed_seconds / 2)
        answers = self._fleet.call("stacks", dict.fromkeys(generation.node_ids, ()))
        stacks = {rank: stack for by_rank in answers.values() for rank, stack in by_rank.items()}
        ranks = sorted(stacks, key=lambda rank: (rank != diagnosis.rank, rank))[:_MAX_STACKS]
        evidence = {**diagnosis.evidence, "stacks": {str(rank): stacks[rank] for rank in ranks}}
        return dataclasses.replace(diagnosis, evidence=evidence)

    def diagnose_ended(self, generation: Generation) -> Diagnosis | None:
        return diagnose(generation.signals((), False), learn_limits(None, 0, (), None))

    def conclude(self, generation: Generation, diagnosis: Diagnosis, spares: Sequence[Node]) -> Diagnosis:
        """Revises a diagnosis with the trainers' last messages. Call it once they have ended."""
        # A dying node may have had time to report its trainers' deaths, but not its own. An Xid follows its crash.
        if fuller := self.diagnose_ended(generation):
            # A program that has lost a peer just exits, which looks like a bug of its own.
            was_victim = (diagnosis.cause, fuller.cause) == (Cause.USER_ERROR, Cause.CRASH) and generation.runs_own_code
            if fuller.cause in (Cause.NODE_LOST, Cause.DEVICE, diagnosis.cause) or was_victim:
                return fuller
            diagnosis = dataclasses.replace(diagnosis, distrust=max(diagnosis.distrust, fuller.distrust))
        return self._test_links(generation, diagnosis, spares) if diagnosis.cause is Cause.NETWORK else diagnosis

    def notices(self, generation: Generation, preempted: Collection[str]) -> list[Diagnosis]:
        """Returns a diagnosis, once, for each node that Ray is draining or whose trainers have got SIGTERM."""
        told: dict[str, list[int]] = {node_id: [] for node_id in generation.node_ids if node_id in preempted}
        for rank in (progress.rank for progress in self._fleet.progress(generation.number) if progress.told_to_end):
            told.setdefault(generation.location_of(rank)[0], []).append(rank)
        new = {node_id: ranks for node_id, ranks in told.items() if node_id not in generation.under_notice}
        generation.under_notice.update(new)
        return [
            Diagnosis(
                Cause.PREEMPTED,
                f"node {node_id[:8]} gave notice by SIGTERM" if ranks else f"Ray is taking node {node_id[:8]} away",
                ranks[0] if len(ranks) == 1 else None,
                node_id,
                evidence={"notice": "SIGTERM" if ranks else "drain", "ranks": ranks},
            )
            for node_id, ranks in new.items()
        ]

    def note_pace(self, generation: Generation) -> bool:
        """Returns True when a window of step times has ended, so that stragglers can be judged."""
        progress, pace = self._fleet.progress(generation.number), generation.pace
        if not pace or len(progress) != generation.plan.layout.devices:
            return False
        if not pace.has_whole_window(progress[0].rank, progress[0].pace):  # spares most turns the sorting
            return False
        return pace.note([one.pace for one in sorted(progress, key=lambda one: one.rank)])

    def _find_crawl(self, generation: Generation) -> Diagnosis | None:
        """Slow steps have many causes, so they are a fault only if a link is slow too."""
        if len(generation.node_ids) > 1 and generation.pace and generation.pace.take_crawl():
            bad_links = judge_links(self.links.measure()).bad_links
            if any(set(link) <= set(generation.node_ids) for link in bad_links):
                return Diagnosis(Cause.NETWORK, "the steps have slowed to a crawl")
        return None

    def _test_links(self, generation: Generation, diagnosis: Diagnosis, spares: Sequence[Node]) -> Diagnosis:
        """TCP is quick to test. Collectives are tested only if it finds nothing."""
        test, speeds = "tcp", self.links.measure()
        links = {}
        if not (judge_links(speeds).bad_links or generation.runs_own_code):
            links = self.links.measure_collectives([*generation.plan.nodes, *spares])
            speeds = self.links.measure() if blamed(links) else speeds  # a node may have been cut off meanwhile
        verdict = self.links.keep_out(speeds)
        if links and not verdict.bad_links:
            test, speeds = COLLECTIVES, {pair: bytes_per_second(outcome) for pair, outcome in links.items()}
            verdict = LinkVerdict(judge_links(speeds).bad_links, blamed(links)[:1], next(iter(blamed(links)), None))
        worst = sorted(speeds, key=speeds.__getitem__)[:_MAX_LINKS]
        summary = diagnosis.summary
        if verdict.culprit and test == COLLECTIVES:
            summary += f". Node {verdict.culprit[:8]} answers over TCP, but its collectives with other nodes fail"
        elif verdict.culprit:
            summary += f". Tests between nodes show that {verdict.culprit[:8]} is cut off"
        elif verdict.bad_links:
            one, other = verdict.bad_links[0]
            summary += f". The link from node {one[:8]} to {other[:8]} fails its test"
        evidence = {**diagnosis.evidence, "test": test, "left_out": list(verdict.cut_off)}
        evidence["links"] = [{"nodes": list(link), "bytes_per_second": speeds[link]} for link in worst]
        return dataclasses.replace(diagnosis, summary=summary, node_id=verdict.culprit, evidence=evidence)

    def _note_start(self, seconds: float | None) -> None:
        if seconds:
            self._slowest_start_seconds = max(seconds, self._slowest_start_seconds or 0)

    def _note_first_step(self, generation: Generation, seconds: float) -> float:
        """Returns the slowest first step since the plan last changed."""
        plan, slowest = self._slowest_first_step
        self._slowest_first_step = generation.plan, max(seconds, slowest if plan == generation.plan else 0)
        return self._slowest_first_step[1]
