"""Small preference data, and TRL's trainers on a run's own batches."""

import random
from unittest import mock

import torch

from everstep.workers.data.batches import Batches
from everstep.workers.data.tokenizer import Tokenizer
from tests.support.data import write_lines
from tests.support.models import pretrained_run
from tests.support.specs import merged

# It writes something after each turn's end token, as ChatML does.
TEMPLATE = (
    "{% for message in messages %}{{ message.role[0] }}:{{ message.content }}{{ eos_token }}|{% endfor %}"
    "{% if add_generation_prompt %}a:{% endif %}"
)
TRAIN = {"lr": 1e-3, "schedule": "constant", "warmup_steps": 0, "weight_decay": 0, "beta": 0.3}


def records_for(objective, count=90, seed=0):
    """Chosen answers have more a's."""
    draw = random.Random(seed)

    def turn(role, letters):
        return [{"role": role, "content": "".join(draw.choices(letters, k=draw.randint(2, 9))) + "."}]

    def record():
        earlier = (turn("user", "xyz") + turn("assistant", "xyz")) * (draw.random() < 0.3)
        prompt, good, bad = earlier + turn("user", "xyz"), turn("assistant", "aab"), turn("assistant", "abb")
        if objective == "dpo":
            return {"prompt": prompt, "chosen": good, "rejected": bad}
        label = draw.random() < 0.6
        return {"prompt": prompt, "completion": good if label else bad, "label": label}

    return [record() for _ in range(count)]


def preference_changes(folder, objective, **changes):
    data = {"train": write_lines(folder / "a.jsonl", records_for(objective)), "chat_template": TEMPLATE, "seq_len": 60}
    return merged({"data": data, "train": TRAIN}, changes)


def preference_run(folder, objective, family="llama", **changes):
    return pretrained_run(folder, family, **preference_changes(folder, objective, **changes))


def with_trl(config, records, folder):
    """Its log of each step. TRL tokenises the records itself, and takes them in the run's order."""
    import datasets
    import transformers
    import trl

    batches, train = Batches.of_run(config), config.train
    origins = (origin for step in range(1, train.steps + 1) for (origin,) in batches.origins(step))
    Tokenizer.of_run(config).save(folder / "tokenizer")
    trainer, settings = (trl.DPOTrainer, trl.DPOConfig) if train.objective == "dpo" else (trl.KTOTrainer, trl.KTOConfig)

    class InOrder(trainer):
        def _get_train_sampler(self, *_):
            return torch.utils.data.SequentialSampler(self.train_dataset)

    recipe = {"learning_rate": train.lr, "lr_scheduler_type": "constant", "adam_beta2": train.betas[1]}
    recipe |= {"beta": train.beta, "max_steps": train.steps, "per_device_train_batch_size": train.global_batch_size}
    quiet = {"report_to": [], "save_strategy": "no", "logging_steps": 1, "disable_tqdm": True}
    plain = {"use_cpu": True, "bf16": False, "activation_checkpointing": False, "max_length": config.data.seq_len}
    model, reference = (
        transformers.AutoModelForCausalLM.from_pretrained(config.model.source.location) for _ in range(2)
    )
    with mock.patch.object(datasets.Dataset, "shuffle", lambda self, **_: self):
        theirs = InOrder(
            model,
            reference,
            args=settings(str(folder / "trl"), **recipe, **quiet, **plain),
            train_dataset=datasets.Dataset.from_list([records[origin.document - 1] for origin in origins]),
            processing_class=transformers.AutoTokenizer.from_pretrained(folder / "tokenizer"),
        )
    theirs.train()
    return theirs.state.log_history[: train.steps]
