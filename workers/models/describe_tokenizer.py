"""Says what transformers makes of a tokenizer's files. It runs in a subprocess."""

import json
import tempfile
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import transformers

from everstep.workers.contract.config import ModelSource
from everstep.workers.contract.errors import InputError

_SAMPLE = "It's 42 or 12345.60,  said they:\n\n\tCafé 東京 👩‍🎨 (x_1)?  "


def describe(
    files: Mapping[str, bytes],
    source: ModelSource,
    runs_own_code: bool,
    model_settings: Mapping[str, Any] | None,
    new_tokens: Sequence[str],
) -> dict[str, Any]:
    """The files that it saves, as it is read beside the model's config.json, which is how an export is read."""
    with tempfile.TemporaryDirectory() as own, tempfile.TemporaryDirectory() as saved:
        for name, content in files.items():
            Path(own, name).parent.mkdir(exist_ok=True)
            Path(own, name).write_bytes(content)
        if runs_own_code:
            original = _load(source.location, revision=source.revision, trust_remote_code=True)
        else:
            original = _load(
                own, config=_config(own, source.location if source.revision else own), trust_remote_code=False
            )
        if not original.is_fast:
            raise InputError(
                f"model.tokenizer: {type(original).__name__} of {source.location} is written in Python, which is not "
                "supported yet. Use a copy of the tokenizer that has a tokenizer.json."
            )
        added = original.get_added_vocab()  # which would lose their own settings
        original.add_tokens([transformers.AddedToken(one, normalized=False) for one in new_tokens if one not in added])
        original.save_pretrained(saved)
        names = [path.relative_to(saved) for path in Path(saved).rglob("*") if path.is_file()]
        contents = {str(name): Path(saved, name).read_bytes().decode("latin-1") for name in sorted(names)}
        Path(saved, "config.json").write_text(json.dumps(model_settings or {}))
        exported = _load(saved, trust_remote_code=runs_own_code) if model_settings else original
    if not exported.is_fast or exported.encode(_SAMPLE) != original.encode(_SAMPLE):
        raise InputError(
            f"model.tokenizer: beside this model, transformers reads {source.location} as a {type(exported).__name__}, "
            "which gives other tokens, so the export would not tokenise as the training did. "
            "Use the model's own tokenizer."
        )
    for token in new_tokens:
        if exported.backend_tokenizer.token_to_id(token) not in exported.encode(token, add_special_tokens=False):
            raise InputError(
                f"model.new_tokens has {token!r}, which this tokenizer cannot keep as one token. Remove it."
            )
    contents["tokenizer.json"] = exported.backend_tokenizer.to_str().encode().decode("latin-1")
    templates = exported.chat_template or {}
    facts = {
        "start_id": exported.bos_token_id,
        "end_id": exported.eos_token_id,
        "pad_id": exported.pad_token_id,
        "special_tokens": exported.special_tokens_map,
        "chat_templates": {"default": templates} if isinstance(templates, str) else templates,
        "splits_special_tokens": bool(exported.split_special_tokens),
    }
    return {"files": contents, "facts": facts}


def _load(location: str, **options: Any) -> Any:
    return transformers.AutoTokenizer.from_pretrained(location, **options)


def _config(folder: str, name: str) -> Any:
    """transformers chooses the class of some tokenizers by their name on the hub."""
    try:
        config = transformers.AutoConfig.from_pretrained(folder, trust_remote_code=False)
    except (ValueError, OSError):
        config = transformers.PreTrainedConfig.from_pretrained(folder)
    config.name_or_path = name
    return config
