"""The peers of benchmarks.throughput: the transformers model, trained as each one's manual shows.

Usage: throughput_peers.py NAME FOLDER [RAY_ADDRESS]. Rank 0 writes a line to FOLDER/steps.jsonl after each step.
After NAME, +onednn lends the peer the CPU kernel that Everstep multiplies with.
"""

import itertools
import json
import sys
import time
from collections.abc import Callable
from pathlib import Path

import torch
import torch.distributed as dist
from torch.distributed.fsdp import fully_shard
from transformers import AutoModelForCausalLM

from everstep.workers.kernels.linear import Linear, Matmuls

MODEL, SEQ_LEN, DEVICES, ROWS_A_DEVICE = "HuggingFaceTB/SmolLM2-135M", 1024, 2, 2
ADAMW = {"lr": 2e-5, "betas": (0.9, 0.95), "weight_decay": 0.1, "fused": True}
WITH_ONEDNN = "+onednn"
HAS_ONEDNN = any(argument.endswith(WITH_ONEDNN) for argument in sys.argv)


def new_model() -> torch.nn.Module:
    torch.set_num_threads(1)
    model = AutoModelForCausalLM.from_pretrained(MODEL, dtype=torch.float32, use_cache=False).train()
    for layer in model.modules() if HAS_ONEDNN else ():
        if isinstance(layer, torch.nn.Linear):
            layer.__class__, layer.matmuls = Linear, Matmuls()
    return model


def keep_stepping(folder: Path, micro_step: Callable[[torch.Tensor, bool], None]) -> None:
    for step in itertools.count(1):
        began = time.monotonic()
        for row in range(1, ROWS_A_DEVICE + 1):
            micro_step(torch.randint(49152, (1, SEQ_LEN)), row == ROWS_A_DEVICE)
        if dist.get_rank() == 0:
            with open(folder / "steps.jsonl", "a") as log:
                print(json.dumps({"step": step, "seconds": time.monotonic() - began}), file=log)


def by_hand(folder: Path, model: torch.nn.Module) -> None:
    optimizer = torch.optim.AdamW(model.parameters(), **ADAMW)

    def micro_step(ids: torch.Tensor, is_last: bool) -> None:
        if hasattr(model, "require_backward_grad_sync"):
            model.require_backward_grad_sync = is_last
        model(input_ids=ids, labels=ids).loss.div(ROWS_A_DEVICE).backward()
        if is_last:
            torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
            optimizer.step()
            optimizer.zero_grad()

    keep_stepping(folder, micro_step)


def fsdp2(folder: Path) -> None:
    dist.init_process_group("gloo")
    model = new_model()
    for block in model.model.layers:
        fully_shard(block)
    by_hand(folder, fully_shard(model))


def ray_train(folder: Path) -> None:
    import ray.train.torch

    ray.init(sys.argv[3])
    ray.train.torch.TorchTrainer(
        lambda: by_hand(folder, ray.train.torch.prepare_model(new_model())),
        scaling_config=ray.train.ScalingConfig(num_workers=DEVICES),
        run_config=ray.train.RunConfig(storage_path=str(folder / "ray")),
    ).fit()


def accelerate(folder: Path) -> None:
    from accelerate import Accelerator

    accelerator, model = Accelerator(cpu=True, gradient_accumulation_steps=ROWS_A_DEVICE), new_model()
    model, optimizer = accelerator.prepare(model, torch.optim.AdamW(model.parameters(), **ADAMW))

    def micro_step(ids: torch.Tensor, is_last: bool) -> None:
        with accelerator.accumulate(model):
            accelerator.backward(model(input_ids=ids, labels=ids).loss)
            if is_last:
                accelerator.clip_grad_norm_(model.parameters(), 1.0)
            optimizer.step()
            optimizer.zero_grad()

    keep_stepping(folder, micro_step)


def deepspeed(folder: Path) -> None:
    import deepspeed

    dist.init_process_group("gloo")
    model, rows = new_model(), {"train_micro_batch_size_per_gpu": 1, "gradient_accumulation_steps": ROWS_A_DEVICE}
    zero = {"stage": 2, "reduce_bucket_size": 2e7, "allgather_bucket_size": 2e7}  # its defaults take 2 GB each
    settings = rows | {"gradient_clipping": 1.0, "zero_optimization": zero}
    optimizer = torch.optim.AdamW(model.parameters(), **ADAMW)
    engine = deepspeed.initialize(model=model, optimizer=optimizer, config=settings)[0]

    def micro_step(ids: torch.Tensor, _: bool) -> None:
        engine.backward(engine(input_ids=ids, labels=ids).loss)
        engine.step()

    keep_stepping(folder, micro_step)


if __name__ == "__main__":
    peers = {peer.__name__: peer for peer in (fsdp2, ray_train, accelerate, deepspeed)}
    peers[sys.argv[1].removesuffix(WITH_ONEDNN)](Path(sys.argv[2]))
