"""What others see of a job: its states, causes and curves, and none of its data.

An error's words may quote a row, so they count as data. Only what is named here is public, so a new kind of event or
a new field is private until it is added.
"""

import json
import shlex
from collections.abc import Mapping
from typing import Any

from everstep.service.domain.events import Cause
from everstep.service.domain.job_state import Because, JobState, JobStatus

HIDDEN = "[hidden]"
_COMMANDS = ("command", "resume_command")
_FOR_THE_OWNER = "The job's owner and admins see the details."
_PUBLIC_FIELDS = {
    *("time", "kind", "step", "act", "user", "job", "generation", "layout", "devices", "path"),
    *("cause", "rank", "node_id", "device", "after", "lifted", "source", "seconds", "steps_lost"),
    *("batch", "figure", "value", "usual", "action", "blames", "loss", "perplexity", "tokens", "sets"),
    *("at_step", "set", "skip", "unskip", "from_step", "abandoned", "scores"),
    *("because", "unasked", "from_devices", "checkpoint_step", "best_step", "best_eval_loss"),
}
_PUBLIC_EVIDENCE = {
    *("exit_status", "ranks", "suspects", "repeats", "nvml", "notice", "lost_nodes", "links", "left_out", "epoch"),
    *("slowdown", "compute_seconds", "expected_seconds", "step_seconds", "test", "recomputed"),
}
_KINDS_IN_OWN_WORDS = {
    *("checkpoint", "saved", "pinned", "unpinned", "profiled", "evaluation", "updated", "rolled_back", "skipped"),
    *("scores", "reference", "starting", "moved", "restarted", "leaving", "resumed"),
    *("recovered", "resized", "unprotected", "staged_copies", "drill", "taken_over", "succeeded", "cancelled"),
}
_CAUSES_THAT_QUOTE_ERRORS = {Cause.USER_ERROR, Cause.CRASH, Cause.OUT_OF_MEMORY, Cause.NETWORK}
_SUMMARIES = {
    "started": "Training began after step {step}.",
    "spike": "Batch {batch}, at step {step}, is a spike.",
    "fault": "A fault was found, with the cause {cause}.",
    "no_scores": "Job {job} has no scores for step {step}.",
    "failed": "The job failed.",
    "suspended": "The job was suspended.",
    "refused": "What {user} asked for was refused.",
}
_SUSPENSIONS: dict[object, str] = {
    Because.USER: "{user} suspended the job.",
    Because.SERVICE: "The job was suspended, as its service was stopped.",
    Because.SPIKE: "The job has suspended itself after a spike.",
    Because.SCRIPT: "The job has suspended itself, as its state cannot follow a resize.",
}


def public_event(event: Mapping[str, Any]) -> dict[str, Any]:
    public = {name: value for name, value in event.items() if name in _PUBLIC_FIELDS}
    if "evidence" in event:
        public["evidence"] = {name: value for name, value in event["evidence"].items() if name in _PUBLIC_EVIDENCE}
    return public | {"message": _public_message(event)}


def public_reason(status: JobStatus) -> str | None:
    if status.reason is None or status.state in (JobState.QUEUED, JobState.STARTING, JobState.RUNNING):
        return status.reason and before_details(status.reason)
    return f"Its events give the cause. {_FOR_THE_OWNER}"


def public_spec(spec: Mapping[str, Any]) -> dict[str, Any]:
    commands = {field: _without_arguments(command) for field, command in commands_of(spec).items()}
    inner = {"milestone_job": public_spec(spec["milestone_job"])} if spec.get("milestone_job") else {}
    return {**spec, **commands, **inner, "env": dict.fromkeys(spec.get("env", ()), HIDDEN)}


def public_settings(settings: Mapping[str, Any]) -> dict[str, Any]:
    """Those of an update, which everybody may see."""
    return {key: HIDDEN if key.split(".")[0] in ("env", "milestone_job") else value for key, value in settings.items()}


def without_commands(text: str, spec: Mapping[str, Any]) -> str:
    """For those who may read another's logs, where Everstep's own messages quote its commands."""
    for command in sorted(commands_of(spec).values(), key=len, reverse=True):
        for quoted in (shlex.join(command), json.dumps(command, ensure_ascii=False)):
            text = text.replace(quoted, " ".join(_without_arguments(command)))
    return text


def commands_of(spec: Mapping[str, Any]) -> dict[str, list[str]]:
    return {field: spec[field] for field in _COMMANDS if isinstance(spec.get(field), list)}


def _without_arguments(command: list[str]) -> list[str]:
    program, *arguments = command
    is_only_a_name = "=" not in program and program.split() == [program]
    return [program if is_only_a_name else HIDDEN, *[HIDDEN][: len(arguments)]]


def _public_message(event: Mapping[str, Any]) -> str:
    kind, evidence, message = event["kind"], event.get("evidence", {}), str(event.get("message", ""))
    if kind in ("waiting", "yielding", "quarantined", "no_standby"):
        return before_details(message)
    if kind == "suspended" and (summary := _SUSPENSIONS.get(event.get("because"))):
        return f"{summary.format(user=event.get('user'))} {_FOR_THE_OWNER}"
    is_plain_end = "error" not in evidence and ("exit_status" in evidence or "epoch" in evidence)
    has_own_cause = kind == "fault" and event.get("cause") not in _CAUSES_THAT_QUOTE_ERRORS
    if kind in _KINDS_IN_OWN_WORDS or has_own_cause or is_plain_end:
        return message
    known = {name: event.get(name, "unknown") for name in _PUBLIC_FIELDS}
    return f"{_SUMMARIES.get(kind, '').format(**known)} {_FOR_THE_OWNER}".lstrip()


def before_details(reason: str) -> str:
    """The reason for a wait or a quarantine quotes an error only after a colon."""
    own_words, colon, _ = reason.partition(": ")
    return f"{own_words.removesuffix('. The last')}." if colon else reason
