"""Keeps track of a job's `command`: which command a start runs, and whether there may be another start."""

import contextlib
import dataclasses
from collections.abc import Iterator

from everstep.service.controller.generation import Generation
from everstep.service.controller.messages import ControllerSettings, Directives
from everstep.service.controller.script_digest import digest_of_script
from everstep.service.controller.status_recorder import StatusRecorder
from everstep.service.domain.job_state import BY_THE_SERVICE, DesiredState, ScriptHistory
from everstep.service.planner.demand import Demand
from everstep.service.recovery.policy import at_kept_size, why_not_restarted
from everstep.service.runs.records import read_history, write_history
from everstep.workers.contract.config import AnyConfig, CodeConfig
from everstep.workers.contract.reports import LoopStarted, RankState
from everstep.workers.storage.output import Output


class RestartGuard:
    """For a job that has no `command`, it changes and forbids nothing."""

    def __init__(self, settings: ControllerSettings, output: Output, recorder: StatusRecorder) -> None:
        self._settings, self._recorder, self._output = settings, recorder, output
        self._is_command = isinstance(settings.config, CodeConfig) and bool(settings.config.command)
        self.history, self._is_end_stored = ScriptHistory(), True
        if self._is_command:
            stored = read_history(self._output)
            # An earlier release recorded no request.
            self._note(dataclasses.replace(stored, request=stored.request or settings.request * settings.has_run))

    @property
    def may_restart(self) -> bool:
        return not self._is_command or self.history.may_restart(self._settings.resume_command)

    @property
    def is_spent(self) -> bool:
        """Says whether a command that may not restart has had the one start that its user asked for."""
        return not self.may_restart and self.history.has_started and self.history.request == self._settings.request

    @property
    def needs_output(self) -> bool:
        """Is False for a script that keeps its own state, since it may have cleared the output itself."""
        return not self._is_command or self.history.uses_loop

    def sized(self, demand: Demand) -> Demand:
        return at_kept_size(demand, self.history)

    def refusal(self, directives: Directives) -> str:
        if fault := self._recorder.last_fault:
            return why_not_restarted(str(self._recorder.status.reason), fault.evidence.get("traceback", ""))
        if directives.desired_state is DesiredState.PAUSE:
            return why_not_restarted((directives.stop or BY_THE_SERVICE).message)
        return why_not_restarted("It had to leave its devices, as for a drain or a restart of the service.")

    @contextlib.contextmanager
    def starting(self, config: AnyConfig, devices: int) -> Iterator[AnyConfig]:
        """Yields the config to run. The start is stored first, so that no crash hides it from the next controller."""
        if not (self._is_command and isinstance(config, CodeConfig)):
            yield config
            return
        resume_command = self._settings.resume_command if self.history.has_started else ()
        started = dataclasses.replace(self.history, devices=devices, request=self._settings.request)
        started = dataclasses.replace(started, code=self._code(), ended_at=None, has_left_loop=False)
        write_history(self._output, started)
        yield dataclasses.replace(config, command=resume_command or config.command)
        self._note(started)

    def hear(self, news: LoopStarted | RankState) -> None:
        history = dataclasses.replace(self.history, uses_loop=True)
        if isinstance(news, RankState):
            history = dataclasses.replace(history, rank_state=news.names, rank_state_devices=news.ranks)
        if history != self.history:
            self._note(history)
            with contextlib.suppress(OSError):  # agents tell the next controller again, and so does the next start
                write_history(self._output, history)

    def note_end(self, generation: Generation) -> None:
        """Call it before the step of a `break` is logged, as any later controller may then resume from that step."""
        if self.history.uses_loop:
            left = generation.step_of_break
            step = left.step if left else generation.step
            self._note(dataclasses.replace(self.history, ended_at=step, has_left_loop=left is not None))
            self._is_end_stored = False
            self.store_end()

    def store_end(self) -> bool:
        """Returns False while the output cannot be written."""
        with contextlib.suppress(OSError):
            if not self._is_end_stored and self._output.record.exists():  # or the output has been deleted
                write_history(self._output, self.history)
            self._is_end_stored = True
        return self._is_end_stored

    def has_ended_at(self, step: int) -> bool:
        """A user may run a finished script again. After a `break`, that would train on unless the script is new."""
        history = self.history
        if history.ended_at != step:
            return False
        return history.request == self._settings.request or (history.has_left_loop and history.code == self._code())

    def _code(self) -> str:
        config = self._settings.config
        assert isinstance(config, CodeConfig)
        try:
            return digest_of_script(config, self._settings.environment)
        except OSError:  # the ranks say what is wrong with the workdir
            return ""

    def _note(self, history: ScriptHistory) -> None:
        self.history = history
        self._recorder.update(script=history)
