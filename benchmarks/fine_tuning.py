"""Trained tokens a second on real chats, beside TRL's SFTTrainer. Usage: python -m benchmarks.fine_tuning

Both tune SmolLM2-135M-Instruct in fp32 on two cores, on the answers alone. Both sides stay warm, and take turns of one
step: the other is stopped meanwhile. Everstep has its planner's layout, snapshots and checksums, and no Ray.

The share of a step's tokens that is trained varies widely, so each side's tokens count by its share over a whole epoch.
"""

import json
import statistics
import sys
import tempfile
from pathlib import Path

from benchmarks.systems import TORCHRUN
from benchmarks.turns import Side, note_step

MODEL, SEQ_LEN, DEVICES, ROWS = "HuggingFaceTB/SmolLM2-135M-Instruct", 512, 2, 4
CHATS = Path(__file__).parents[2] / "shared/data/corpora/alpaca_en_demo.json"
WARM_STEPS, TURNS = 3, 5
# Each has about the tokens of Everstep's step. The chats have 190 on average.
SETTINGS = {
    "TRL, packed": {"packing": True, "per_device_train_batch_size": 1, "gradient_accumulation_steps": ROWS // DEVICES},
    "TRL, one chat a pass": {"per_device_train_batch_size": 1, "gradient_accumulation_steps": 5},
}


def chats() -> list[dict]:
    return [
        {
            "prompt": [{"role": "user", "content": "\n\n".join(filter(None, [one["instruction"], one["input"]]))}],
            "completion": [{"role": "assistant", "content": one["output"]}],
        }
        for one in json.loads(CHATS.read_text())
    ]


def train_with_trl(folder: Path, name: str) -> None:
    import datasets
    import torch
    import transformers
    import trl

    class Counting(trl.SFTTrainer):
        def get_batch_samples(self, *arguments):
            batches, trained = super().get_batch_samples(*arguments)
            self.tokens = self.accelerator.reduce(torch.tensor(sum(batch["labels"].numel() for batch in batches)))
            return batches, trained

    class Noting(transformers.TrainerCallback):
        def on_step_end(self, _, state, *__, **___):
            if state.is_world_process_zero:
                note_step(folder, round(trainer.tokens.item() * share))

    torch.set_num_threads(1)
    fast = {
        "bf16": False,
        "gradient_checkpointing": False,
        "optim": "adamw_torch_fused",
        "ddp_find_unused_parameters": False,
    }
    quiet = {"report_to": [], "save_strategy": "no", "logging_strategy": "no", "disable_tqdm": True}
    config = trl.SFTConfig(
        str(folder), max_length=SEQ_LEN, use_cpu=True, ddp_backend="gloo", **fast, **quiet, **SETTINGS[name]
    )
    model = transformers.AutoModelForCausalLM.from_pretrained(MODEL, dtype=torch.float32)
    trainer = Counting(model, config, train_dataset=datasets.Dataset.from_list(chats()), callbacks=[Noting()])
    labels = torch.cat([trainer.data_collator([row])["labels"][0] for row in trainer.train_dataset])
    share = (labels >= 0).float().mean().item()
    trainer.train()


def train_with_everstep(folder: Path) -> None:
    from everstep.service.planner.hardware import cpu_node
    from everstep.service.planner.search import plan
    from everstep.service.runs.validation import validate
    from everstep.service.spec.loading import parse_spec
    from everstep.workers.contract.reports import StepRecord
    from everstep.workers.data.batches import Batches
    from tests.support.local_training import LocalJob, start_warm_parent
    from tests.support.specs import start_run

    (folder / "chats.json").write_text(json.dumps(chats()))
    data, train = {"train": "chats.json", "seq_len": SEQ_LEN}, {"global_batch_size": ROWS}
    spec = parse_spec({"name": "tutor", "model": MODEL, "data": data, "train": train}, folder)
    layout = plan(validate(spec, ()).demand, [cpu_node("node", "127.0.0.1", DEVICES, 16 << 30)]).layout
    with LocalJob(config := start_run(spec), start_warm_parent()) as job:
        job.launch(layout, snapshots=True, verification=True)
        batches = Batches.of_run(config)
        usual = statistics.mean(batches.of_step(step).trained_tokens for step in range(1, config.train.steps))
        for step in range(config.train.steps):
            job.listen_until(lambda step=step: job.heard(StepRecord)[step:], "a step")
            note_step(folder, round(usual))


def compare(folder: Path, name: str) -> None:
    module = "benchmarks.fine_tuning"
    with Side(folder / "theirs", module, name, TORCHRUN) as theirs, Side(folder / "ours", module, "Everstep") as ours:
        turns = []
        for side, steps in ((theirs, 2), (ours, WARM_STEPS)):
            for _ in range(steps):  # the first use of memory pays for its pages
                side.step()
        for _ in range(TURNS):
            turns.append((ours.step(), theirs.step()))
            print(*(f"{tokens} tokens in {seconds:.1f} s" for tokens, seconds in turns[-1]), sep="; ")
    ratios = [(mine[0] / mine[1]) / (other[0] / other[1]) for mine, other in turns]
    speeds = [sum(tokens for tokens, _ in side) / sum(took for _, took in side) for side in zip(*turns, strict=True)]
    print(
        f"{name}: {speeds[1]:.0f} trained tokens/s. Everstep: {speeds[0]:.0f}, or {speeds[0] / speeds[1]:.2f} times"
        f" as many, with a standard error of {statistics.stdev(ratios) / TURNS**0.5:.2f}"
    )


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
