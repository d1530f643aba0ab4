"""A plain FSDP2 script that knows nothing of Everstep, and saves and loads with torch.distributed.checkpoint."""

import json
import math
import uuid

import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict
from torch.distributed.fsdp import fully_shard
from torch.nn import functional
from transformers import AutoConfig, AutoModelForCausalLM

LR, WARMUP_STEPS, STEPS = 1e-3, 3, 30


def lr_at(step):
    if step <= WARMUP_STEPS:
        return LR * step / WARMUP_STEPS
    return LR / 10 + 0.9 * LR * (1 + math.cos(math.pi * (step - WARMUP_STEPS) / (STEPS - WARMUP_STEPS))) / 2


def new_model(settings, seed=0):
    torch.manual_seed(seed)
    return AutoModelForCausalLM.from_config(AutoConfig.for_model(**settings))


def new_optimizer(model):
    matrices, others = ([one for one in model.parameters() if (one.ndim > 1) is wanted] for wanted in (True, False))
    groups = [{"params": matrices, "weight_decay": 0.1}, {"params": others, "weight_decay": 0.0}]
    return torch.optim.AdamW(groups, betas=(0.9, 0.95))


def run_step(model, optimizer, step, ids, labels, rank=0, ranks=1):
    logits = model(ids[rank::ranks])
    logits = getattr(logits, "logits", logits).flatten(0, 1)
    loss = functional.cross_entropy(logits, labels[rank::ranks].flatten(), reduction="sum") / (labels >= 0).sum()
    (loss * ranks).backward()
    torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
    for group in optimizer.param_groups:
        group["lr"] = lr_at(step)
    optimizer.step()
    optimizer.zero_grad()
    return loss.detach()


def run(folder, ranks, settings, batches, save_at=None, load=None):
    """Trains to the last batch, and gives the losses by step. It saves to `folder`/dcp."""
    arguments = ranks, folder, f"file://{folder}/{uuid.uuid4().hex}", settings, batches, save_at, load
    torch.multiprocessing.spawn(_train, arguments, ranks) if ranks > 1 else _train(0, *arguments)
    return dict(json.loads((folder / "losses.json").read_text()))


def _train(rank, ranks, folder, rendezvous, settings, batches, save_at, load):
    dist.init_process_group("gloo", rendezvous, rank=rank, world_size=ranks)
    try:
        model = new_model(settings, seed=bool(load))
        for module in (*model.model.layers, model):
            fully_shard(module, mesh=dist.device_mesh.init_device_mesh("cpu", (ranks,)))
        optimizer, done, losses = new_optimizer(model), 0, []

        def state(step):
            return dict(zip(("model", "optimizer"), get_state_dict(model, optimizer), strict=True), step=step)

        if load:
            dcp.load(loaded := state(0), checkpoint_id=load)
            set_state_dict(model, optimizer, model_state_dict=loaded["model"], optim_state_dict=loaded["optimizer"])
            done = loaded["step"]
        for step, batch in enumerate(batches[done:], done + 1):
            dist.all_reduce(loss := run_step(model, optimizer, step, *batch, rank, ranks))
            losses.append((step, loss.item()))
            if step == save_at:
                dcp.save(state(step), checkpoint_id=folder / "dcp")
        if rank == 0:
            (folder / "losses.json").write_text(json.dumps(losses))
    finally:
        dist.destroy_process_group()
