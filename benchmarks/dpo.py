"""Pairs a second in DPO, beside TRL's DPOTrainer. Usage: python -m benchmarks.dpo

Both tune SmolLM2-135M-Instruct in fp32 on two cores, for one epoch of the same pairs. Both precompute the reference,
and that pass counts. They take turns: the pass, and then each step. Everstep has its planner's layout, snapshots and
checksums, and no Ray. A pair is an Alpaca instruction with its own answer, and the answer of the next.
Memory is the most private memory that a training process has had, so snapshots, which are shared, count apart.
"""

import itertools
import json
import sys
import tempfile
from pathlib import Path

from benchmarks.fine_tuning import CHATS, DEVICES, MODEL, SEQ_LEN, chats
from benchmarks.systems import TORCHRUN
from benchmarks.turns import Side, note_step

PAIRS, STEPS = 8, 4
_MOST_CHARACTERS = 1700  # which fit in SEQ_LEN
SETTINGS = {"TRL": False, "TRL with oneDNN": True}  # whether it borrows the CPU kernel that Everstep multiplies with


def pairs() -> list[dict]:
    short = [one for one in chats() if len(json.dumps(one)) < _MOST_CHARACTERS][: PAIRS * STEPS + 1]
    return [
        {"prompt": one["prompt"], "chosen": one["completion"], "rejected": other["completion"]}
        for one, other in itertools.pairwise(short)
    ]


def train_with_trl(folder: Path, name: str) -> None:
    import datasets
    import torch
    import transformers
    import trl

    from everstep.workers.kernels.torch_private import onednn_linear

    def multiply(left, right):
        return onednn_linear(left.contiguous(), right.T)

    def note() -> None:
        torch.distributed.barrier()
        if torch.distributed.get_rank() == 0:
            note_step(folder, 0)

    class Timed(trl.DPOTrainer):
        def _precompute_ref_logps(self, *arguments):
            note()
            scored = super()._precompute_ref_logps(*arguments)
            note()
            return scored

    class Noting(transformers.TrainerCallback):
        def on_step_end(self, *_, **__):
            note()

    torch.set_num_threads(1)
    kernels = torch.library.Library("aten", "IMPL")
    if SETTINGS[name]:
        kernels.impl("mm", multiply, "CPU")
        kernels.impl("mm.out", lambda left, right, out: out.copy_(multiply(left, right)), "CPU")
        kernels.impl("addmm_", lambda total, left, right: total.add_(multiply(left, right)), "CPU")
    batch = {"per_device_train_batch_size": 1, "gradient_accumulation_steps": PAIRS // DEVICES}  # the least padding
    fast = {"bf16": False, "activation_checkpointing": False, "optim": "adamw_torch_fused"}
    fast |= {"ddp_find_unused_parameters": False, "precompute_ref_log_probs": True}
    quiet = {"report_to": [], "save_strategy": "no", "logging_strategy": "no", "disable_tqdm": True}
    on_cpus = {"use_cpu": True, "ddp_backend": "gloo"}
    config = trl.DPOConfig(str(folder), max_length=SEQ_LEN, num_train_epochs=1, **on_cpus, **batch, **fast, **quiet)
    model = transformers.AutoModelForCausalLM.from_pretrained(MODEL, dtype=torch.float32)
    records = datasets.Dataset.from_json(str(folder.parent / "pairs.json"), cache_dir=str(folder / "cache"))
    Timed(model, args=config, train_dataset=records, callbacks=[Noting()]).train()


def train_with_everstep(folder: Path) -> None:
    from everstep.service.planner.hardware import cpu_node
    from everstep.service.planner.search import plan
    from everstep.service.runs.validation import validate
    from everstep.service.spec.loading import parse_spec
    from everstep.workers.contract.reports import ReferenceProgress, StepRecord, TrainersReady
    from tests.support.local_training import LocalJob, start_warm_parent
    from tests.support.specs import start_run

    def note(condition, what: str) -> None:
        job.listen_until(condition, what, seconds=3600)  # with TRL's turn
        note_step(folder, 0)

    data, train = {"train": "../pairs.json", "seq_len": SEQ_LEN}, {"global_batch_size": PAIRS, "steps": STEPS}
    spec = parse_spec({"name": "tutor", "model": MODEL, "data": data, "train": train}, folder)
    layout = plan(validate(spec, ()).demand, [cpu_node("node", "127.0.0.1", DEVICES, 16 << 30)]).layout
    with LocalJob(start_run(spec), start_warm_parent()) as job:
        job.launch(layout, snapshots=True, verification=True)
        note(lambda: job.heard(TrainersReady), "the trainers")
        note(lambda: any(news.share == 1 for news in job.heard(ReferenceProgress)), "the reference pass")
        for step in range(STEPS):
            note(lambda step=step: job.heard(StepRecord)[step:], "a step")


def compare(folder: Path, name: str) -> None:
    module = "benchmarks.dpo"
    (folder / "pairs.json").write_text(json.dumps(pairs()))
    with Side(folder / "theirs", module, name, TORCHRUN) as theirs, Side(folder / "ours", module, "Everstep") as ours:
        _loading, *turns = [(ours.step()[1], theirs.step()[1]) for _ in range(2 + STEPS)]
    speeds = []
    for title, side, times in zip(("Everstep", name), (ours, theirs), zip(*turns, strict=True), strict=True):
        reference, *steps = times
        speeds.append(PAIRS * STEPS / (reference + sum(steps)))
        each = ", ".join(f"{seconds:.1f}" for seconds in steps)
        print(f"{title}: {speeds[-1]:.2f} pairs/s in {side.peak_bytes / 1e9:.2f} GB a rank", end="")
        print(f" (reference pass {reference:.1f} s, steps {each} s)")
    print(f"Everstep trains {speeds[0] / speeds[1]:.2f} times as many pairs a second")


def main() -> None:
    if not CHATS.exists():
        print("The chats are in ../shared, which is absent.")
        return
    for name in SETTINGS:
        with tempfile.TemporaryDirectory() as folder:
            compare(Path(folder), name)


if __name__ == "__main__":
    if not sys.argv[1:]:
        main()
    elif sys.argv[2] in SETTINGS:
        train_with_trl(Path(sys.argv[1]), sys.argv[2])
    else:
        train_with_everstep(Path(sys.argv[1]))
