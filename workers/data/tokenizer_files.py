"""Gathers a tokenizer's files, and has transformers read them."""

import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from everstep.workers.contract.codec import from_plain
from everstep.workers.contract.config import ModelSource
from everstep.workers.contract.errors import InputError
from everstep.workers.processes.calls import CallError, call
from everstep.workers.storage import hub, hub_access
from everstep.workers.storage.answers import cached_answer
from everstep.workers.storage.path import StoragePath
from everstep.workers.storage.paths import storage_path

DEFINITION = "tokenizer.json"
SETTINGS = "tokenizer_config.json"
TEMPLATE = "chat_template.jinja"
MORE_TEMPLATES = "additional_chat_templates"
_BESIDE_THE_VOCABULARY = (SETTINGS, "special_tokens_map.json", "added_tokens.json", TEMPLATE)
_OTHER_VOCABULARIES = (
    *("vocab.json", "merges.txt", "vocab.txt", "tekken.json", "tiktoken.model"),
    *("tokenizer.model", "spiece.model", "sentencepiece.model", "sentencepiece.bpe.model"),
)
FILE_PATTERNS = (DEFINITION, *_BESIDE_THE_VOCABULARY, *_OTHER_VOCABULARIES, "chat_template.*", f"{MORE_TEMPLATES}/*")
_PATIENCE_SECONDS = 180


@dataclass(frozen=True)
class TokenizerFacts:
    end_id: int | None
    start_id: int | None = None
    pad_id: int | None = None
    special_tokens: dict[str, str] = field(default_factory=dict)  # bos_token and its like, which templates use
    chat_templates: dict[str, str] = field(default_factory=dict)
    splits_special_tokens: bool = False


def find_files(source: ModelSource) -> dict[str, StoragePath]:
    """By name, as many mirrors of the hub give no listing. None, if there is no vocabulary."""
    found = _present(source, [DEFINITION]) or _present(source, list(_OTHER_VOCABULARIES))
    if not found:
        return {}
    more = ["tool_use.jinja"] if source.revision else (storage_path(source.location) / MORE_TEMPLATES).names()
    return found | _present(source, [*_BESIDE_THE_VOCABULARY, *(f"{MORE_TEMPLATES}/{name}" for name in more)])


def describe(
    files: Mapping[str, bytes],
    source: ModelSource,
    model_settings: Mapping[str, Any] | None,
    trusts_code: bool = False,
    new_tokens: Sequence[str] = (),
) -> tuple[dict[str, bytes], TokenizerFacts]:
    """The files as transformers saves them. `files` may hold the config.json that lies beside them."""
    runs_own_code = trusts_code and b'"auto_map"' in files.get(SETTINGS, b"")

    def ask() -> Any:
        function, environment = "everstep.workers.models.describe_tokenizer:describe", hub_access.environment()
        options = {"with_torch": True, "environment": environment} if runs_own_code else {}
        try:
            arguments = dict(files), source, runs_own_code, model_settings, new_tokens
            return call(function, *arguments, timeout_seconds=_PATIENCE_SECONDS, **options)  # type: ignore[arg-type]
        except CallError as error:
            raise InputError(
                f"model.tokenizer: {source.location} cannot be read ({error}). Restore its files."
            ) from error

    question = [sorted(files.items()), source.revision and source.location, json.dumps(model_settings), *new_tokens]
    answer = ask() if runs_own_code else cached_answer("transformers", question, ask)
    saved = {name: content.encode("latin-1") for name, content in answer["files"].items()}
    return saved, from_plain(TokenizerFacts, answer["facts"])


def _present(source: ModelSource, names: list[str]) -> dict[str, StoragePath]:
    return {name: file for name in names if (file := hub.find_file(source, name))}
