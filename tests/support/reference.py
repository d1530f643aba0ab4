"""The plain loop that Everstep must equal: one process, transformers and PyTorch's optimizers."""

import collections
import copy
import dataclasses
import itertools
import math
import re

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


def rounded_to_nf4(weight):
    """To the nearest of the QLoRA paper's levels, which are quantiles of the normal distribution."""
    low, high = (torch.special.ndtri(torch.linspace(0.9677083, 0.5, count)[:-1].double()) for count in (8, 9))
    levels = (torch.cat([-low, torch.zeros(1), high]) / high.max()).float()
    blocks = functional.pad(weight.flatten(), (0, -weight.numel() % 64)).view(-1, 64)
    scales = blocks.abs().amax(1, keepdim=True)
    nearest = levels[((blocks / scales).nan_to_num()[..., None] - levels).abs().argmin(-1)]
    return (nearest * scales).flatten()[: weight.numel()].view_as(weight)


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
    for found in (found for found in config.model.architecture.parameters() if found.is_quantised):
        model.get_parameter(found.name).data = rounded_to_nf4(model.get_parameter(found.name).data)
    model = peft.inject_adapter_in_model(settings, model)
    for path, module in model.named_modules():
        if hasattr(module, "lora_A"):
            name = ".".join(filter(None, [path.removesuffix(".base_layer"), getattr(module, "parameter_name", "")]))
            fill(module.lora_A.default.weight, adapters[f"{name}.lora_A.weight"], config)
    for path, module in model.named_modules():
        if {path, path.rpartition(".")[2]} & set(lora.train_modules):
            module.requires_grad_()
    return model


@dataclasses.dataclass
class Sums:
    """Over a batch's trained tokens."""

    by_row: torch.Tensor
    balance: torch.Tensor | float = 0
    squared_log_sum_exp: torch.Tensor | float = 0
    of_routers: torch.Tensor | float = 0
    max_logit: float = -math.inf
    expert_load: float | None = None


def sums_of(model, batch):
    """The sequences of a packed row are run one by one."""
    ids, labels = torch.from_numpy(batch.input_ids), torch.from_numpy(batch.labels)
    routing = {"output_router_logits": True} if getattr(model.config, "router_aux_loss_coef", 0) else {}
    balance = of_routers = 0
    chosen = []  # of each row: for each layer, the tokens of each expert
    if not (batch.has_restarts or routing):
        logits = model(ids, use_cache=False).logits
    else:
        rows = []
        for row, targets, positions in zip(ids, labels, batch.position_ids, strict=True):
            starts = (positions == 0).nonzero()[0][1:].tolist()
            outputs = [model(sequence[None], use_cache=False, **routing) for sequence in row.tensor_split(starts)]
            rows.append(torch.cat([one.logits[0] for one in outputs]))
            if routing and len(trained := (targets >= 0).nonzero()):
                by_layer = [torch.cat(parts) for parts in zip(*(one.router_logits for one in outputs), strict=True)]
                experts, per_token = by_layer[0].shape[1], model.config.num_experts_per_tok
                each = [load_balancing_loss_func((one[: trained[-1] + 1],), experts, per_token) for one in by_layer]
                balance += len(trained) * sum(each) / len(each)
                of_routers += sum(one[targets >= 0].logsumexp(-1).square().sum() for one in by_layer) / len(by_layer)
                picks = (one[: trained[-1] + 1].topk(per_token).indices.flatten() for one in by_layer)
                chosen.append(torch.stack([one.bincount(minlength=experts) for one in picks]).double())
        logits = torch.stack(rows)
    by_row = functional.cross_entropy(logits.flatten(0, 1), labels.flatten(), reduction="none").view_as(labels).sum(1)
    trained = logits[labels >= 0]
    load = (sum(chosen).amax(1) / sum(chosen).mean(1)).max().item() if chosen else None
    return Sums(by_row, balance, trained.logsumexp(-1).square().sum(), of_routers, trained.max().item(), load)


def losses_of(model, batch):
    """The summed loss and balance loss."""
    sums = sums_of(model, batch)
    return sums.by_row.sum(), sums.balance


def held_out_loss(model, config, rows=None):
    batches = Batches.of_run(config)
    batch = batches.held_out(rows or range(batches.held_out_rows))
    with torch.no_grad():
        return losses_of(model, batch)[0].item() / batch.trained_tokens


def merged_weights(model):
    """As an export has them, with any adapters added in."""
    model = copy.deepcopy(model)
    for module in (module for module in model.modules() if hasattr(module, "lora_A")):
        module.merge()
    return {name.replace(".base_layer", ""): one for name, one in model.state_dict().items() if ".lora_" not in name}


def norms_by_layer(model, values_of):
    squares = collections.Counter()
    for name, parameter in model.named_parameters():
        if parameter.requires_grad:
            ends = {"embed_tokens": "embedding", "lm_head": "head"}
            layer = next(iter(re.findall(r"layers\.(\d+)\.", name)), ends.get(name.split(".")[-2], "other"))
            squares[layer] += 0 if (values := values_of(parameter)) is None else values.double().square().sum().item()
    return {layer: math.sqrt(total) for layer, total in squares.items()}


def source_losses(batches, step, batch, by_row):
    sources, tokens = torch.tensor(batches.sources_of_step(step, range(len(batch)))), (batch.labels >= 0).sum(axis=1)
    return {
        name: by_row[sources == at].sum().item() / tokens[(sources == at).numpy()].sum()
        for at, name in enumerate(batches.source_names)
        if at in sources
    }


class PlainMuon:
    """torch.optim.Muon on the blocks' matrices, with one for each expert."""

    def __init__(self, model, decays):
        named = ((name, p) for name, p in model.named_parameters() if p.requires_grad and not name.endswith("bias"))
        in_blocks = [p for name, p in named if ".layers." in name and p.ndim > 1]
        self.matrices = {p: list(p.data.view(-1, *p.shape[-2:])) for p in in_blocks}
        groups = [{"params": own, "decays": decays[p]} for p, own in self.matrices.items()]
        self._muon = torch.optim.Muon(groups, adjust_lr_fn="match_rms_adamw") if groups else None

    def step(self, lr, weight_decay):
        for p, own in self.matrices.items():
            for matrix, gradient in zip(own, p.grad.view(-1, *p.shape[-2:]), strict=True):
                matrix.grad = gradient
        if self._muon:
            for group in self._muon.param_groups:
                group |= {"lr": lr, "weight_decay": weight_decay * group["decays"]}
            self._muon.step()


def plain_loop(config, steps=None, skipped=(), after_step=lambda step, model: None, frozen=""):
    """Gives a record of each step, the model, and its optimizer. `frozen` is a regular expression for names."""
    train, model = config.train, first_model(config)
    for name, parameter in model.named_parameters():
        parameter.requires_grad_(parameter.requires_grad and not (frozen and re.search(frozen, name)))
    model = with_peft(model, config) if config.model.architecture.lora else model
    unskipped = dataclasses.replace(config, data=dataclasses.replace(config.data, skip=()))
    batches, numbers = (
        Batches.of_run(unskipped if skipped else config),
        (n for n in itertools.count(1) if n not in skipped),
    )
    spared = ("bias", *(f"{module}.weight" for module in train.no_weight_decay))
    decays = {p: p.ndim > 1 and not name.endswith(spared) for name, p in model.named_parameters()}
    muon = PlainMuon(model if config.model.architecture.uses_muon else torch.nn.Module(), decays)
    decays = {p: wanted for p, wanted in decays.items() if p not in muon.matrices}
    groups = [{"params": [p for p in decays if decays[p] is wanted], "decays": wanted} for wanted in (True, False)]
    optimizer = torch.optim.AdamW(groups)
    records, tokens_trained = [], 0
    for step in range(1, (train.steps if steps is None else steps) + 1):
        now = [train, *(phase for phase in train.optimizer_phases if phase.first_step <= step)][-1]
        batch = batches.of_step(number := next(numbers))
        tokens, sums = int((batch.labels >= 0).sum()), sums_of(model, batch)
        terms = {"loss": sums.by_row.sum(), "balance_loss": sums.balance}
        terms |= {"z_loss": now.z_loss * sums.squared_log_sum_exp, "router_z_loss": now.router_z_loss * sums.of_routers}
        terms = {name: total / tokens for name, total in terms.items()}
        balance = (getattr(model.config, "router_aux_loss_coef", 0) or 0) * terms["balance_loss"]
        model.zero_grad()
        (terms["loss"] + balance + terms["z_loss"] + terms["router_z_loss"]).backward()
        tokens_trained += tokens
        record = {"step": step, "tokens": tokens, "tokens_trained": tokens_trained, "max_logit": sums.max_logit}
        record |= {name: value.item() if value else None for name, value in terms.items()}
        record["expert_load"] = sums.expert_load
        record["weight_norms"] = norms_by_layer(model, lambda parameter: parameter)
        record["grad_norms"] = norms_by_layer(model, lambda parameter: parameter.grad)
        record["source_losses"] = source_losses(batches, number, batch, sums.by_row)
        grad_norm = torch.nn.utils.clip_grad_norm_(model.parameters(), now.clip_grad_norm or math.inf)
        for group in optimizer.param_groups:
            group |= {"lr": cosine_lr(train, step), "betas": now.betas, "eps": now.eps}
            group["weight_decay"] = now.weight_decay * group["decays"]
        optimizer.step()
        muon.step(cosine_lr(train, step), now.weight_decay)
        after_step(step, model)
        records.append(record | {"grad_norm": grad_norm.item()})
    return records, model, optimizer


def column(records, name):
    return [record[name] for record in records]


def assert_same_run(records, expected):
    assert column(records, "step") == column(expected, "step")
    assert column(records, "tokens") == column(expected, "tokens")
    assert column(records, "loss") == pytest.approx(column(expected, "loss"), rel=0, abs=1e-5)
    assert column(records, "grad_norm") == pytest.approx(column(expected, "grad_norm"), rel=1e-4, abs=0)


def assert_same_figures(records, expected):
    assert column(records, "tokens_trained") == column(expected, "tokens_trained")
    for name in ("balance_loss", "z_loss", "router_z_loss"):
        assert column(records, name) == pytest.approx(column(expected, name), abs=1e-5), name
    assert column(records, "max_logit") == pytest.approx(column(expected, "max_logit"), rel=1e-4)
    for made, plain in zip(records, expected, strict=True):
        assert not plain["expert_load"] or made["expert_load"] == pytest.approx(plain["expert_load"]), made["step"]
        for name in ("weight_norms", "grad_norms", *["source_losses"] * bool(made["source_losses"])):
            assert made[name] == pytest.approx(plain[name], rel=1e-4), (name, made["step"])


def assert_bit_for_bit(records, expected):
    for name in ("step", "loss", "grad_norm", "lr"):
        assert column(records, name) == column(expected, name)
