"""Generates the samples of an evaluation, greedily.

Each token takes a forward pass with no cache of keys and values, which is what every layout and family can do.
"""

import functools

import numpy as np
import torch

from everstep.workers.contract.config import RunConfig, Samples
from everstep.workers.contract.reports import Group, Phase, Sample
from everstep.workers.data.batches import Batch
from everstep.workers.data.tokenizer import Tokenizer
from everstep.workers.parallel.mesh import Mesh
from everstep.workers.trainer.engine import Engine
from everstep.workers.trainer.micro_batches import MicroBatch, Share
from everstep.workers.trainer.objective import Logits, LossAccumulator, Objective


class _Predicting(Objective):
    def __init__(self, rows: int, mesh: Mesh) -> None:
        self.tokens, self._is_counted = torch.zeros(rows, dtype=torch.int64, device=mesh.device), mesh.at.tp == 0

    def add_losses(self, rows: MicroBatch, logits: Logits, sums: LossAccumulator) -> None:
        found = rows.answers @ logits.most_likely().double()  # 0 on the CP ranks that lack a row's last token
        self.tokens[rows.first_row : rows.first_row + len(found)] = found.long() * self._is_counted


def write_samples(engine: Engine, config: RunConfig, mesh: Mesh, is_told: bool) -> tuple[Sample, ...]:
    """All ranks take part. Only one that tells the controller needs the tokenizer, and gets them."""
    if not (samples := config.samples):
        return ()
    answers = generate(engine, samples, config.data.seq_len, mesh)
    mesh.progress.enter(Phase.READING)
    pairs = zip(samples.prompts, answers, strict=True) if is_told else ()
    tokenizer = functools.cache(lambda: Tokenizer.of_run(config))
    return tuple(Sample(prompt.text, tokenizer().decode(ids).replace("\0", "\ufffd")) for prompt, ids in pairs)


def generate(engine: Engine, samples: Samples, seq_len: int, mesh: Mesh) -> list[list[int]]:
    """The tokens that follow each prompt, without the one that ends them. All ranks take part, and get them."""
    texts = [list(prompt.ids) for prompt in samples.prompts]
    going = list(texts)
    with torch.compiler.set_stance("force_eager"):  # each length would be compiled
        for _ in range(samples.max_tokens):
            own, predicting = mesh.layout.replica_rows(len(going), mesh.at.dp), _Predicting(len(going), mesh)
            engine.forward(
                Share(_rows(going[own.start : own.stop]), own.start, len(going), joins_rows=True), predicting
            )
            with mesh.progress.waiting(Group.WORLD):
                tokens = mesh.world.all_reduce(predicting.tokens).tolist()
            pairs = [(text, token) for text, token in zip(going, tokens, strict=True) if token not in samples.stop_ids]
            for text, token in pairs:
                text.append(token)
            if not (going := [text for text, _ in pairs if len(text) < seq_len]):
                break
    return [text[len(prompt.ids) :] for text, prompt in zip(texts, samples.prompts, strict=True)]


def _rows(texts: list[list[int]]) -> Batch:
    """Only each last position has a label, so only that gets logits."""
    rows = Batch.blank(len(texts), max(map(len, texts), default=1))
    for row, text in enumerate(texts):
        rows.input_ids[row, : len(text)], rows.labels[row, len(text) - 1] = np.array(text), 0
    return rows
