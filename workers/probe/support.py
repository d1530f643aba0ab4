"""Decides which seams a model gets, and which techniques it is refused. It runs in a subprocess."""

import dataclasses
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any

import torch

from everstep.workers.contract.architecture import OWN_ATTENTION, UNTRIED, Refusal, Support, Technique
from everstep.workers.contract.config import ModelSource
from everstep.workers.contract.errors import InputError
from everstep.workers.contract.layout import Layout
from everstep.workers.kernels.torch_private import router_recorders
from everstep.workers.models.describe import balance_weight_of
from everstep.workers.models.structure import are_fused_experts, text_config
from everstep.workers.probe.reference import Reference
from everstep.workers.probe.trial import Trials, is_fault_of_machine

_ALONE = Layout(zero=1, micro_batch_size=2)  # the batch has three rows, so micro-batches of two sizes are tried
_ALWAYS = (Technique.ZERO3, Technique.FULL)


def find_support(attempts: Sequence[Mapping[str, Any]], code_source: ModelSource | None) -> dict[str, Any]:
    """`attempts` are shrunken settings, of which the first that transformers can run is used."""
    torch.set_num_threads(1)  # a pool of threads does not survive a fork
    problem = ""
    for settings in attempts:
        try:
            reference = Reference(settings, code_source)
        except Exception as error:
            if isinstance(error, InputError) or is_fault_of_machine(error):
                raise
            problem = problem or " ".join(str(error).split())[:120]
            continue
        return dataclasses.asdict(_support_of(Trials(reference)))
    reason = f"{UNTRIED} ({problem})"
    return dataclasses.asdict(Support(refusals=tuple(Refusal(one, reason) for one in Technique if one not in _ALWAYS)))


def _support_of(trials: Trials) -> Support:
    support, lacks = _with_seams(trials)
    return replace(support, refusals=tuple(Refusal(*found) for found in _refusals(trials, support, lacks) if found[1]))


def _with_seams(trials: Trials) -> tuple[Support, dict[str, str]]:
    """All at once or, if that fails, each that passes. Also says why each of the others is lacking."""
    model, support, lacks = trials.model(False), trials.reference.observed(), {}
    seams: dict[str, dict[str, Any]] = {
        "attention": {"attention": OWN_ATTENTION, "packs": True},
        "loss": {"chunks_loss": True},
    }
    if trials.reference.has_unseen_window():
        lacks["attention"] = "its attention has a window of an unknown kind"
        del seams["attention"]
    if any(map(are_fused_experts, model.modules())):
        seams["experts"] = {"groups_experts": True}
    if router_recorders(model) and balance_weight_of(text_config(model).to_dict()) is not None:
        seams["routers"] = {"watches_routers": True}
    with_all = replace(support, **{name: value for seam in seams.values() for name, value in seam.items()})
    if not (lacks or trials.failure(with_all, _ALONE)):
        return with_all, lacks
    if trials.failure(support, _ALONE) and (
        failure := trials.failure(support := replace(support, attention="eager"), _ALONE)
    ):
        raise InputError(
            f"model.from: this {model.config.model_type} cannot be trained, since beside other rows or before padding "
            f"{failure}. Use a causal model."
        )
    for name, seam in (seams | {"masks": {"packs": True}}).items():
        if (tried := replace(support, **seam)) != support:
            if failure := trials.failure(tried, _ALONE):
                lacks[name] = failure
            else:
                support = tried
    return support, lacks


def _refusals(trials: Trials, support: Support, lacks: Mapping[str, str]) -> Iterator[tuple[Technique, Any]]:
    shape = trials.config(support).model.architecture

    def failure(**layout: Any) -> str | None:
        return trials.failure(support, replace(_ALONE, **layout))

    def without(seam: str, what: str) -> str | None:
        return f"{what} ({lacks[seam]})" if seam in lacks else None

    no_loss = without("loss", "its embedding and head cannot be taken apart from it")
    no_attention = without("attention", "it cannot use Everstep's attention function")
    ep = 2 if support.groups_experts else 1
    # Those that nearly always pass are first tried together.
    are_sound = not failure(dp=2, ep=ep, zero=3, recompute="selective")
    yield Technique.ZERO3, not are_sound and failure(dp=2, zero=3)
    yield Technique.SELECTIVE, not are_sound and failure(recompute="selective")
    yield Technique.FULL, not are_sound and failure(recompute="full")
    no_experts = without("experts", "its experts cannot be grouped") or "it has no experts in transformers' fused form"
    yield Technique.EP, no_experts if ep == 1 else not are_sound and failure(dp=2, ep=ep)
    has_no_plan = not any(found.tp_dim is not None and found.layer is not None for found in shape.weights)
    yield (
        Technique.TP,
        (has_no_plan and "transformers has no TP plan for it") or no_loss or no_attention or failure(tp=2),
    )
    is_recurrent = support.recurrent and f"its {support.recurrent[0]} carries a state along the row"
    yield Technique.CP, no_attention or is_recurrent or failure(cp=2)
    cut = shape.layers > 1 and not no_loss and failure(pp=shape.layers, schedule="zero_bubble")  # after every block
    yield Technique.PP, no_loss or (cut and f"its blocks share more than the hidden states ({cut})")
