"""Starts a job's agents, calls and polls them, and notices when one is gone."""

import contextlib
import itertools
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from everstep.service.controller.runtime import AgentError, Agents, Clock
from everstep.service.health.limits import Absences, find_silent
from everstep.service.planner.hardware import Node
from everstep.workers.contract.config import AnyConfig
from everstep.workers.contract.link import Signal
from everstep.workers.contract.reports import AgentReport, Evaluation, Inventory, Message, RankProgress, StepRecord

_CALL_SECONDS = 90.0
# A wait, and the turn that follows it, look at every agent. One for each answer would be work in the square of their
# number, so answers gather for a moment first.
_GATHER_SECONDS_AN_AGENT = 0.001
_LONGEST_GATHER_SECONDS = 0.2


@dataclass
class _Member:
    agent: Any
    heard_at: float
    poll: Any = None
    cursor: int = 0
    report: AgentReport | None = None
    has_answered: bool = False  # this controller, or an earlier one


@dataclass
class News:
    messages: list[Message] = field(default_factory=list)
    lost: dict[str, str] = field(default_factory=dict)  # how, by node
    silent_seconds: float = 0  # the longest that one of them had not been heard
    problems: dict[str, str] = field(default_factory=dict)  # why a lost node cannot train the job


class Fleet:
    def __init__(self, agents: Agents, clock: Clock, epoch: int) -> None:
        self._agents, self._clock, self._epoch = agents, clock, epoch
        self._members: dict[str, _Member] = {}
        self.absences = Absences()
        self.cut_off: set[str] = set()  # nodes whose agents answer, but cannot reach the others
        self._news = News()
        self._adopted: set[str] = set()
        self._is_catching_up = False
        self._progress: dict[int, list[RankProgress]] = {}  # by generation, until a report comes or an agent goes
        self._listened_at = self._clock.monotonic()

    @property
    def reports(self) -> dict[str, AgentReport]:
        """Holds the latest report of each agent that has answered, by node."""
        return {node_id: member.report for node_id, member in self._members.items() if member.report}

    @property
    def ready(self) -> set[str]:
        return {node_id for node_id, report in self.reports.items() if report.ready} - self.cut_off

    @property
    def unreachable(self) -> frozenset[str]:
        """Holds the nodes that were lost or cut off, and have not been ready since."""
        missed = self.absences.recent(self._clock.monotonic()) | (self.cut_off & self._members.keys())
        return frozenset(missed and missed - self.ready)

    def report_of(self, node_id: str) -> AgentReport | None:
        return self._members[node_id].report if node_id in self._members else None

    def progress(self, generation: int) -> list[RankProgress]:
        """Returns the progress of the generation's ranks. The list is cached, so callers must not change it."""
        if generation not in self._progress:
            # An agent has the trainers of one generation at a time.
            of_agents = (report.progress for report in self.reports.values() if report.progress)
            self._progress[generation] = list(
                itertools.chain.from_iterable(ranks for ranks in of_agents if ranks[0].generation == generation)
            )
        return self._progress[generation]

    def heard_since(self, node_ids: Collection[str], moment: float) -> bool:
        return all(node_id in self._members and self._members[node_id].heard_at > moment for node_id in node_ids)

    def keep(self, granted: Sequence[Node], also: Collection[str], config: AnyConfig) -> None:
        """Starts an agent on each granted node, and ends the agents of nodes that are on neither list."""
        for node_id in sorted(self._members.keys() - {node.id for node in granted} - set(also)):
            self._agents.kill(self._members.pop(node_id).agent)
            self._progress.clear()
        for node in granted:
            if node.id not in self._members and self.absences.may_return(node.id, self._clock.monotonic()):
                self._members[node.id] = _Member(self._agents.start(node, config), self._clock.monotonic())

    def adopt(self) -> set[str]:
        """Takes over an earlier controller's agents. One on a node that the job is leaving may hold its state."""
        for node_id, agent in self._agents.find().items():
            self._members[node_id] = _Member(agent, self._clock.monotonic(), has_answered=True)
        self._adopted, self._is_catching_up = set(self._members), True
        return set(self._members)

    def ask(self, node_id: str, method: str, *arguments: Any) -> Any:
        """Begins a call to one agent, and returns its handle without waiting."""
        return self._agents.call(self._members[node_id].agent, method, self._epoch, *arguments)

    def take_results(self, calls: dict[str, Any]) -> dict[str, Any]:
        """Removes the calls that have ended, and returns the results of those that succeeded. No node is lost."""
        results, ended = {}, self._agents.wait(list(calls.values()), 0) if calls else []
        for node_id in [node_id for node_id, call in calls.items() if call in ended]:
            with contextlib.suppress(AgentError):
                results[node_id] = self._agents.result(calls.pop(node_id))
        return results

    def listen(self, timeout_seconds: float) -> News:
        """A successor is told of steps again, each by only some agents. It hears all first, or its log would skip."""
        has_news = self._news.lost or (self._news.messages and not self._adopted)
        self._wait([], 0 if has_news else timeout_seconds)
        news, self._news = self._news, News()
        if any(node_id in self._members and not self._members[node_id].report for node_id in self._adopted):
            self._news.messages, news.messages = news.messages, []
        elif self._is_catching_up:
            self._adopted, self._is_catching_up = set(), False
            news.messages.sort(key=_steps_first)
        return news

    def call(
        self, method: str, arguments: Mapping[str, Sequence[Any]], timeout_seconds: float = _CALL_SECONDS
    ) -> dict[str, Any]:
        """Calls agents in parallel. An agent that fails or falls silent is lost, and has no result."""
        pending = {
            self.ask(node_id, method, *values): node_id
            for node_id, values in arguments.items()
            if node_id in self._members
        }
        results, deadline = {}, self._clock.monotonic() + timeout_seconds
        while pending:
            for answer in self._wait(list(pending), 0.1):
                node_id = pending.pop(answer)
                results[node_id] = self._result(node_id, answer)
            for node_id in pending.values() if self._clock.monotonic() > deadline else ():
                self._lose(node_id, f"its agent did not finish `{method}` in {timeout_seconds:g} s")
            pending = {answer: node_id for answer, node_id in pending.items() if node_id in self._members}
        return {node_id: result for node_id, result in results.items() if node_id in self._members}

    def signal(self, node_ids: Collection[str], signal: Signal) -> None:
        self.call("signal", dict.fromkeys(node_ids, (signal,)))

    def halt(self) -> dict[str, Inventory]:
        """Ends all trainers. Their last messages come with the next `listen`."""
        self._adopted = set()
        answers = self.call("halt", {node_id: [self._members[node_id].cursor] for node_id in self.reports})
        for node_id, (report, _) in answers.items():
            self._absorb(self._members[node_id], report)
        return {node_id: inventory for node_id, (_, inventory) in answers.items()}

    def _wait(self, others: list[Any], timeout_seconds: float) -> list[Any]:
        """Keeps a poll open to every agent. Returns those of `others` that are done."""
        for node_id, member in self._members.items():
            if member.poll is None:
                member.poll = self.ask(node_id, "poll", member.cursor)
        polls = {member.poll: node_id for node_id, member in self._members.items()}
        if not polls:
            self._clock.sleep(timeout_seconds)
            return []
        if timeout_seconds:
            gather_seconds = min(_LONGEST_GATHER_SECONDS, _GATHER_SECONDS_AN_AGENT * len(polls))
            self._clock.sleep(max(0, self._listened_at + gather_seconds - self._clock.monotonic()))
        done = self._agents.wait([*polls, *others], timeout_seconds)
        for answer in done:
            if answer in polls and (report := self._result(polls[answer], answer)):
                self._members[polls[answer]].poll = None
                self._absorb(self._members[polls[answer]], report)
                if report.problem:
                    self._give_up(polls[answer], report.problem)
        self._drop_the_silent()
        return [answer for answer in done if answer not in polls]

    def _result(self, node_id: str, answer: Any) -> Any:
        try:
            return self._agents.result(answer)
        except AgentError as error:
            member = self._members.get(node_id)
            has_reported = member and member.report
            # An agent that was still starting loses its settings with its controller. It is simply started again.
            lacks_settings = error.failed_to_start and member and member.has_answered
            if (error.failed_to_start or (error.start_problem and not has_reported)) and not lacks_settings:
                self._give_up(node_id, f"the agent cannot start: {error.start_problem}")
            self._lose(node_id, str(error))

    def _absorb(self, member: _Member, report: AgentReport) -> None:
        # A poll and a halt can both carry a message.
        unheard = min(len(report.messages), max(0, report.cursor - member.cursor))
        self._news.messages += report.messages[len(report.messages) - unheard :]
        member.cursor, member.report, member.heard_at = (
            max(member.cursor, report.cursor),
            report,
            self._clock.monotonic(),
        )
        member.has_answered = True
        self._progress.clear()

    def _drop_the_silent(self) -> None:
        now = self._clock.monotonic()
        own_pause, self._listened_at = now - self._listened_at, now
        if own_pause > 1:  # the controller was not listening, which is no fault of the agents'
            for member in self._members.values():
                member.heard_at = min(now, member.heard_at + own_pause)
        silences = {node_id: now - member.heard_at for node_id, member in self._members.items()}
        starting = {node_id for node_id, member in self._members.items() if not member.has_answered}
        for node_id in find_silent(silences, starting):
            self._lose(node_id, f"its agent was silent for {silences[node_id]:.0f} s")

    def _give_up(self, node_id: str, problem: str) -> None:
        self._news.problems[node_id] = problem
        self._lose(node_id, problem)

    def _lose(self, node_id: str, how: str) -> None:
        if member := self._members.pop(node_id, None):
            self._agents.kill(member.agent)
            self._progress.clear()
            now = self._clock.monotonic()
            self.absences.note(node_id, now)
            self._news.lost[node_id] = how
            self._news.silent_seconds = max(self._news.silent_seconds, now - member.heard_at)


def _steps_first(message: Message) -> tuple[int, ...]:
    return (0, message.generation, message.step) if isinstance(message, StepRecord | Evaluation) else (1,)
