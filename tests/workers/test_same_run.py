"""Every layout equals the plain transformers loop."""

import json
import subprocess
import sys

import numpy as np
import pytest
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

from everstep.workers.contract.layout import Layout
from everstep.workers.contract.snapshots import CheckpointId
from everstep.workers.data.batches import Batch
from everstep.workers.models.export import export_model
from everstep.workers.parallel.mesh import join_mesh
from everstep.workers.processes.progress import Progress
from everstep.workers.state.checkpoint_files import CheckpointFiles
from everstep.workers.state.pieces import Piece
from everstep.workers.state.reader import read_piece
from everstep.workers.storage.output import Output
from everstep.workers.trainer.agreement import Votes, agree
from everstep.workers.trainer.engine import Engine
from everstep.workers.trainer.micro_batches import Counts, Share
from everstep.workers.trainer.optim.optimizer import AdamW
from tests.support.local_training import LocalJob, ending_at, train
from tests.support.models import short_chats
from tests.support.reference import assert_bit_for_bit, assert_same_run, column, first_model, plain_loop
from tests.support.specs import start_run, tiny_spec

pytestmark = pytest.mark.slow

ALL_THREE = Layout(dp=2, tp=2, pp=2, micro_batch_size=2)
LAYOUTS = [
    Layout(micro_batch_size=8),
    Layout(micro_batch_size=3),
    Layout(dp=2, micro_batch_size=4),
    Layout(dp=3, micro_batch_size=1),  # 3 + 3 + 2 rows: the last replica runs an empty micro-batch
    Layout(tp=2, micro_batch_size=4),
    Layout(pp=2, micro_batch_size=2),
    Layout(pp=3, micro_batch_size=5),  # fewer micro-batches than stages, the last of them padded
    pytest.param(Layout(dp=3, tp=2, micro_batch_size=3), marks=pytest.mark.long),
    ALL_THREE,
]


def name_of(layout):
    return f"{layout}, micro-batch {layout.micro_batch_size}"


def stored(config, checkpoint, name, shape):
    shards = CheckpointFiles(Output(config.output), checkpoint).open()
    return torch.from_numpy(read_piece(Piece.whole(name, tuple(shape)), shards, "the checkpoint"))


@pytest.fixture(scope="module")
def expected(tmp_path_factory):
    return plain_loop(start_run(tiny_spec(tmp_path_factory.mktemp("reference"))))


@pytest.mark.parametrize("layout", LAYOUTS, ids=name_of)
def test_twenty_steps_and_every_parameter_match_the_plain_loop(tmp_path, warm_parent, expected, layout):
    config, (records, model, optimizer) = start_run(tiny_spec(tmp_path)), expected
    with LocalJob(config, warm_parent) as job:
        assert_same_run(job.launch(layout).finish(), records)
        checkpoint = job.save()
    for name, parameter in model.named_parameters():
        torch.testing.assert_close(stored(config, checkpoint, name, parameter.shape), parameter.data, rtol=0, atol=2e-5)
        # The first moment is a mean of gradients, and shows a wrong scale that Adam's update would hide.
        moment = optimizer.state[parameter]["exp_avg"]
        assert (stored(config, checkpoint, f"{name}:exp_avg", parameter.shape) - moment).norm() < 1e-4 * moment.norm()


@pytest.mark.parametrize("layout", [Layout(), Layout(tp=2, pp=2, micro_batch_size=4)], ids=name_of)
def test_untied_head_pad_token_and_other_optimizer_settings_match(tmp_path, warm_parent, layout):
    overrides = {"tie_word_embeddings": False, "pad_token_id": ord(" "), "head_dim": 16}
    settings = {"steps": 6, "betas": [0.8, 0.9], "eps": 1e-4, "weight_decay": 2, "clip_grad_norm": None, "seed": 7}
    config = start_run(tiny_spec(tmp_path, model={"overrides": overrides}, train=settings))
    assert_same_run(train(config, warm_parent, layout), plain_loop(config)[0])


@pytest.mark.parametrize("layout", [Layout(dp=3, micro_batch_size=2), Layout(dp=2, pp=2)], ids=name_of)
def test_short_last_batch_is_trained_though_a_replica_has_no_token(tmp_path, warm_parent, layout):
    (tmp_path / "text.txt").write_text("Nine rows and a few tokens more. " * 9)
    config = start_run(tiny_spec(tmp_path, data={"train": "text.txt"}, train={"steps": None, "warmup_steps": 0}))
    records = train(config, warm_parent, layout)
    assert_same_run(records, plain_loop(config)[0])
    assert (len(records), sum(column(records, "tokens"))) == (2, 33 * 9)


def test_batch_with_no_trained_token_has_no_loss_and_leaves_the_state_finite(tmp_path):
    config = start_run(tiny_spec(tmp_path))
    mesh = join_mesh(Layout(), 0, torch.device("cpu"), torch.distributed.HashStore(), Progress())
    try:
        optimizer = AdamW(engine := Engine(config, mesh), config, mesh)
        for tensor in optimizer.state().values():
            tensor.fill_(0.01)
        loss_sum = engine.forward_backward(Share(Batch.blank(2, 32), 0, 2))
        agreed = agree(mesh, loss_sum, engine.squared_gradient_norm(), Counts(), Votes())
        optimizer.update(1, 1e-3, config.train.optimizer_phase(1), agreed.terms, agreed.grad_norm)
    finally:
        torch.distributed.destroy_process_group()
    assert (agreed.loss, agreed.grad_norm, agreed.tokens) == (0, 0, 0)
    assert all(tensor.isfinite().all() for tensor in optimizer.state().values())


def test_base_model_tuned_on_chats_is_exported_with_the_template_and_stops_at_a_turns_end(tmp_path, warm_parent):
    template = "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>\n{% endfor %}"
    template += "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
    model = {"tokenizer": "HuggingFaceTB/SmolLM2-135M", "overrides": {"vocab_size": 49152}}
    data = short_chats(tmp_path) | {"chat_template": template}
    config = start_run(tiny_spec(tmp_path, model=model, data=data, train={"steps": 1, "warmup_steps": 0}))
    with LocalJob(config, warm_parent) as job:
        job.launch(Layout()).finish()
        export_model(config, job.save(), tmp_path / "model")
    tokenizer = AutoTokenizer.from_pretrained(tmp_path / "model")
    stops = AutoModelForCausalLM.from_pretrained(tmp_path / "model").generation_config.eos_token_id
    assert tokenizer.chat_template == template
    assert tokenizer.convert_ids_to_tokens(stops) == ["<|endoftext|>", "<|im_end|>"]


def test_random_initial_weights_are_identical_on_every_layout(tmp_path, warm_parent):
    overrides = {"intermediate_size": 601}  # several blocks of the random streams in each direction
    for number, layout in enumerate([Layout(), Layout(dp=3), ALL_THREE]):
        spec = tiny_spec(tmp_path / str(number), model={"overrides": overrides}, train={"steps": 1, "lr": 0})
        config = start_run(spec)
        with LocalJob(config, warm_parent) as job:
            job.launch(layout).finish()
            checkpoint = job.save()
        for name, parameter in first_model(config).named_parameters():
            assert torch.equal(stored(config, checkpoint, name, parameter.shape), parameter.data), (layout, name)


@pytest.mark.long
def test_checkpoint_resumes_on_other_layouts_and_bit_for_bit_on_its_own(tmp_path, warm_parent, expected):
    config = start_run(tiny_spec(tmp_path))
    with LocalJob(config, warm_parent) as job:
        unbroken = job.launch(ALL_THREE, checkpoint_every_steps=7).finish()
        checkpoint = job.commit(CheckpointId(7, job.generation))
    assert_bit_for_bit(train(config, warm_parent, ALL_THREE, checkpoint), unbroken[7:])
    with LocalJob(config, warm_parent) as job:
        on_three = job.launch(Layout(dp=3, micro_batch_size=3), checkpoint, checkpoint_every_steps=7).finish()
        checkpoint = job.commit(CheckpointId(14, job.generation))
    on_one = train(config, warm_parent, Layout(micro_batch_size=8), checkpoint)
    assert_same_run(unbroken[:7] + on_three[:7] + on_one, expected[0])


@pytest.mark.parametrize("layout", [Layout(micro_batch_size=4), ALL_THREE], ids=name_of)
def test_bf16_computes_in_bf16_and_keeps_fp32_weights(tmp_path, warm_parent, expected, layout):
    config = ending_at(start_run(tiny_spec(tmp_path, train={"precision": "bf16"})), 3)
    with LocalJob(config, warm_parent) as job:
        records, checkpoint = job.launch(layout).finish(), job.save()
    error = np.abs(np.subtract(column(records, "loss"), column(expected[0][:3], "loss"))).max()
    assert 1e-5 < error < 2**-7
    assert column(records, "grad_norm") == pytest.approx(column(expected[0][:3], "grad_norm"), rel=0.03)
    weight = stored(config, checkpoint, "model.embed_tokens.weight", (331, 32))
    assert not torch.equal(weight, weight.bfloat16().float())

    export_model(config, checkpoint, tmp_path / "model")
    exported = AutoModelForCausalLM.from_pretrained(tmp_path / "model", dtype="auto")
    assert torch.equal(exported.model.embed_tokens.weight, weight.bfloat16())


def test_export_in_several_files_loads_in_transformers_and_trains_on(tmp_path, warm_parent, expected, monkeypatch):
    config = start_run(tiny_spec(tmp_path))
    with LocalJob(config, warm_parent) as job:
        job.launch(Layout(tp=2, pp=2, micro_batch_size=4)).finish()
        monkeypatch.setattr("everstep.workers.models.export.MAX_FILE_VALUES", 20_000)
        export_model(config, job.save(), tmp_path / "model")
    assert len(list((tmp_path / "model").glob("*.safetensors"))) > 1
    model, tokenizer = (kind.from_pretrained(tmp_path / "model") for kind in (AutoModelForCausalLM, AutoTokenizer))
    assert model.dtype == torch.float32
    assert model.lm_head.weight is model.model.embed_tokens.weight
    assert model.generation_config.eos_token_id == tokenizer.eos_token_id
    ids = tokenizer("naïve = 1\n", return_tensors="pt").input_ids
    assert ids[0].tolist() == list("naïve = 1\n".encode())
    torch.testing.assert_close(model(ids).logits, expected[1](ids).logits, rtol=0, atol=1e-4)

    source = {"from": str(tmp_path / "model"), "init": "pretrained", "tokenizer": None}
    tuned = start_run(tiny_spec(tmp_path / "tuned", model=source, train={"steps": 4}))
    assert_same_run(train(tuned, warm_parent, Layout(dp=2, tp=2)), plain_loop(tuned)[0])


@pytest.mark.long
def test_smollm2_from_the_hub_has_transformers_first_loss_under_tp_3_and_pp_2(tmp_path, warm_parent):
    model = {"from": "HuggingFaceTB/SmolLM2-135M", "init": "pretrained", "tokenizer": None}
    (tmp_path / "text.txt").write_text("The quick brown fox jumps over the lazy dog, and runs into the woods. " * 9)
    spec = tiny_spec(tmp_path, model=model, data={"train": "text.txt"}, train={"steps": 1, "global_batch_size": 2})
    config = start_run(spec)
    assert len(config.model.source.revision) == 40
    (first,) = plain_loop(config)[0]
    for layout in (Layout(tp=3, micro_batch_size=2), Layout(pp=2)):
        (record,) = train(config, warm_parent, layout)
        assert record["loss"] == pytest.approx(first["loss"], rel=0, abs=1e-5)


@pytest.mark.long
def test_trainer_runs_under_torchrun(tmp_path, expected):
    config = start_run(tiny_spec(tmp_path))
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2", "--local-addr=127.0.0.1"]
    torchrun += ["--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0"]
    command = [*torchrun, "-m", "everstep.workers.trainer", config.output, "--tp=2", "--micro-batch-size=8"]
    printed = subprocess.run(command, capture_output=True, text=True, check=True).stdout
    assert_same_run([json.loads(line) for line in printed.splitlines() if line.startswith("{")], expected[0])
