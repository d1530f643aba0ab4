"""The plain loop that Everstep must equal: one process, transformers and AdamW."""

import dataclasses
import itertools
import math

import pytest
import torch
from torch.nn import functional
from transformers import AutoConfig, AutoModelForCausalLM, AutoModelForImageTextToText
from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES
from transformers.models.mixtral.modeling_mixtral import load_balancing_loss_func

from everstep.workers.data.batches import Batches
from everstep.workers.models.build import draw
from everstep.workers.models.initial_weights import initial_weights
from everstep.workers.state.pieces import Piece


def fill(tensor, parameter, config):
    whole = Piece.whole(parameter.name, parameter.shape)
    for part, values in initial_weights(config, [whole], draw):
        tensor.data.view(whole.shape)[part.within(whole)] = torch.from_numpy(values.copy())


def first_model(config):
    options = {"dtype": torch.float32, "attn_implementation": "eager", "experts_implementation": "eager"}
    if config.model.pretrained:
        is_causal = config.model.settings["model_type"] in MODEL_FOR_CAUSAL_LM_MAPPING_NAMES
        auto = AutoModelForCausalLM if is_causal else AutoModelForImageTextToText
        return auto.from_pretrained(config.model.source.location, **options)
    model = AutoModelForCausalLM.from_config(AutoConfig.for_model(**config.model.settings), **options)
    for found in config.model.architecture.weights:
        fill(model.state_dict()[found.name], found, config)
    return model


def cosine_lr(train, step):
    """Of a run with changes, by the values and the length that were in force at that step."""
    train = max((phase for phase in train.rates if phase.first_step <= step), key=train.rates.index, default=train)
    if step <= train.warmup_steps:
        return train.lr * step / train.warmup_steps
    angle = math.pi * (step - train.warmup_steps) / (train.steps - train.warmup_steps)
    return train.min_lr + (train.lr - train.min_lr) * (1 + math.cos(angle)) / 2


def with_peft(model, config):
    """PEFT's adapters, from the same first values."""
    import peft

    lora = config.model.architecture.lora
    adapters = {found.name: found for found in config.model.architecture.parameters() if ".lora_A." in found.name}
    adapted = {name.removesuffix(".lora_A.weight"): found.is_expert for name, found in adapters.items()}
    modules, weights = (
        [name for name, is_expert in adapted.items() if is_expert is wanted] for wanted in (False, True)
    )
    settings = peft.LoraConfig(r=lora.rank, lora_alpha=lora.alpha, target_modules=modules, target_parameters=weights)
    model = peft.inject_adapter_in_model(settings, model)
    for path, module in model.named_modules():
        if hasattr(module, "lora_A"):
            name = ".".join(filter(None, [path.removesuffix(".base_layer"), getattr(module, "parameter_name", "")]))
            fill(module.lora_A.default.weight, adapters[f"{name}.lora_A.weight"], config)
    for path, module in model.named_modules():
        if path.rpartition(".")[2] in lora.train_modules:
            module.requires_grad_()
    return model


def losses_of(model, batch):
    """The summed loss and balance loss. The sequences of a packed row are run one by one."""
    ids, labels = torch.from_numpy(batch.input_ids), torch.from_numpy(batch.labels)
    routing = {"output_router_logits": True} if getattr(model.config, "router_aux_loss_coef", 0) else {}
    if not (batch.has_restarts or routing):
        logits = model(ids, use_cache=False).logits
        return functional.cross_entropy(logits.flatten(0, 1), labels.flatten(), reduction="sum"), 0
    loss = balance = 0
    for row, targets, positions in zip(ids, labels, batch.position_ids, strict=True):
        starts = (positions == 0).nonzero()[0][1:].tolist()
        outputs = [model(sequence[None], use_cache=False, **routing) for sequence in row.tensor_split(starts)]
        loss += functional.cross_entropy(torch.cat([one.logits[0] for one in outputs]), targets, reduction="sum")
        if routing and len(trained := (targets >= 0).nonzero()):
            by_layer = [
                torch.cat(parts)[: trained[-1] + 1]
                for parts in zip(*(one.router_logits for one in outputs), strict=True)
            ]
            experts, per_token = by_layer[0].shape[1], model.config.num_experts_per_tok
            each = [load_balancing_loss_func((logits,), experts, per_token) for logits in by_layer]
            balance += len(trained) * sum(each) / len(each)
    return loss, balance


def held_out_loss(model, config):
    batches = Batches.of_run(config)
    batch = batches.held_out(range(batches.held_out_rows))
    with torch.no_grad():
        return losses_of(model, batch)[0].item() / batch.trained_tokens


def plain_loop(config, steps=None, skipped=()):
    """Gives a record of each step, the model, and its optimizer."""
    train, model = config.train, first_model(config)
    model = with_peft(model, config) if config.model.architecture.lora else model
    unskipped = dataclasses.replace(config, data=dataclasses.replace(config.data, skip=()))
    batches, numbers = (
        Batches.of_run(unskipped if skipped else config),
        (n for n in itertools.count(1) if n not in skipped),
    )
    decays = {p: p.ndim > 1 and not name.endswith("bias") for name, p in model.named_parameters()}
    groups = [
        {"params": [p for p in decays if decays[p]], "weight_decay": train.weight_decay},
        {"params": [p for p in decays if not decays[p]], "weight_decay": 0},
    ]
    optimizer = torch.optim.AdamW(groups, betas=train.betas, eps=train.eps)
    records = []
    for step in range(1, (train.steps if steps is None else steps) + 1):
        batch = batches.of_step(next(numbers))
        tokens = int((batch.labels >= 0).sum())
        loss, balance = (total / tokens for total in losses_of(model, batch))
        optimizer.zero_grad()
        (loss + (getattr(model.config, "router_aux_loss_coef", 0) or 0) * balance).backward()
        grad_norm = torch.nn.utils.clip_grad_norm_(model.parameters(), train.clip_grad_norm or math.inf)
        for group in optimizer.param_groups:
            group["lr"] = cosine_lr(train, step)
        optimizer.step()
        records.append({"step": step, "loss": loss.item(), "grad_norm": grad_norm.item(), "tokens": tokens})
        records[-1]["balance_loss"] = balance.item() if balance else None
    return records, model, optimizer


def column(records, name):
    return [record[name] for record in records]


def assert_same_run(records, expected):
    assert column(records, "step") == column(expected, "step")
    assert column(records, "tokens") == column(expected, "tokens")
    assert column(records, "loss") == pytest.approx(column(expected, "loss"), rel=0, abs=1e-5)
    assert column(records, "grad_norm") == pytest.approx(column(expected, "grad_norm"), rel=1e-4, abs=0)


def assert_bit_for_bit(records, expected):
    for name in ("step", "loss", "grad_norm", "lr"):
        assert column(records, name) == column(expected, name)
