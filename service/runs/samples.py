"""Turns `train.samples` into tokens."""

from dataclasses import replace

import numpy as np

from everstep.service.spec.data_sources import reading_of
from everstep.service.spec.schema import JobSpec
from everstep.workers.contract.config import Prompt, RunConfig, Samples
from everstep.workers.contract.errors import InputError
from everstep.workers.data.chat_records import chat_of
from everstep.workers.data.encoders import ChatEncoder
from everstep.workers.data.records import BadRecordError, DataError, about
from everstep.workers.data.tokenizer import Tokenizer

_FIELD = "train.samples.prompts"
_ANSWER = {"role": "assistant", "content": "?"}


def samples_of(spec: JobSpec, tokenizer: Tokenizer, vocab_size: int, has_chats: bool) -> Samples | None:
    """A prompt in plain text is the user's turn if the run trains on chats, and is otherwise continued."""
    if not (given := spec.train.samples):
        return None
    if spec.data.eval is None:
        raise InputError(
            "train.samples is set, but there is no data.eval, and so no evaluation. Add it, or remove this."
        )
    encoder, prompts, stop_ids = ChatEncoder(tokenizer, reading_of(spec.data)), [], {tokenizer.end_id}
    has_chats = has_chats and bool(tokenizer.facts.chat_templates) and spec.data.format != "text"
    for number, prompt in enumerate(given.prompts, 1):
        with about(_FIELD):
            if isinstance(prompt, str) and not has_chats:
                text, ids = prompt, tokenizer.start_ids + tokenizer.encode_as_written([prompt])[0].ids
            else:
                messages = [{"role": "user", "content": prompt}] if isinstance(prompt, str) else prompt
                text, ids = _of_chat(messages, encoder, f"prompt {number}")
                stop_ids.update(encoder.template_tokens().turn_end_ids)
            if not 0 < len(ids) < spec.data.seq_len:
                raise DataError(
                    f"prompt {number} has {len(ids):,} tokens, and data.seq_len is {spec.data.seq_len:,}, so nothing "
                    "can follow it. Give a shorter one that is not empty."
                )
            if max(ids) >= vocab_size:
                raise DataError(f"prompt {number} has a token outside the model's vocab_size. Remove it.")
        prompts.append(Prompt(text, tuple(ids)))
    return Samples(tuple(prompts), given.max_tokens, tuple(sorted(stop_ids)))


def with_samples(config: RunConfig, spec: JobSpec, tokenizer: Tokenizer) -> RunConfig:
    has_chats = bool(config.data.turn_end_ids)
    return replace(config, samples=samples_of(spec, tokenizer, config.model.architecture.vocab_size, has_chats))


def _of_chat(messages: object, encoder: ChatEncoder, where: str) -> tuple[str, list[int]]:
    """Its last message's text, and the tokens before an answer, exactly as training has them."""
    try:
        asked = chat_of({"prompt": messages, "completion": [_ANSWER]}, where)
    except BadRecordError as error:
        raise DataError(f"{where} {error}") from None
    encoded = encoder.encode([asked])
    assert encoded.trained is not None
    return asked.turns[-2].message["content"], encoded.tokens[: int(np.argmax(encoded.trained))].tolist()
