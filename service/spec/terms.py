"""Other trainers' names for settings, and the spec fields that do the same. The table is terms.yaml."""

import functools
from pathlib import Path

import yaml

from everstep.service.spec.fields import Section


class Term(Section):
    topic: str
    fields: tuple[str, ...] = ()  # empty if a spec has no counterpart
    note: str = ""
    names: dict[str, tuple[str, ...]]  # by tool
    also: tuple[str, ...] = ()  # common spellings that belong to no one tool

    def advice(self, name: str) -> str:
        if not self.fields:
            return f"{name} has no counterpart, so remove it. {self.note}"
        return f"In place of {name}, use {' and '.join(self.fields)}. {self.note}".strip()


def plain_name(name: str) -> str:
    """The same for a command-line flag and a key in a file."""
    return name.strip().lstrip("-").lower().replace("-", "_")


@functools.cache
def all_terms() -> list[Term]:
    return [Term(**row) for row in yaml.safe_load(Path(__file__).with_suffix(".yaml").read_bytes())]


@functools.cache
def terms_by_name() -> dict[str, Term]:
    groups = ((names, term) for term in all_terms() for names in (*term.names.values(), term.also))
    return {plain_name(name): term for names, term in groups for name in names}


def note_on(name: str) -> str:
    return terms_by_name()[name].note


def known_name(parts: list[str]) -> str | None:
    """The most specific term in a nested key, such as offload_params in fsdp_config.fsdp_offload_params."""
    known = terms_by_name()
    starts = [".".join(parts[:end]) for end in range(len(parts), 0, -1)]
    outer = next((start for start in starts if start in known), None)
    # Accelerate puts fsdp_ before FSDP's own names. Inner keys count only within another tool's section.
    inner = [part.removeprefix("fsdp_") for part in (parts[outer.count(".") + 1 :] if outer else parts[:1])]
    return next((name for name in reversed(inner) if name in known), outer)
