"""What Loop keeps for each rank, and what it stores once."""

import subprocess
import types

import pytest
import torch
import torch.distributed as dist
from torch import nn

from everstep.workers.own_code.rank_state import RankStateError, check_supported, digest
from tests.support.loop_ranks import load, save
from tests.support.specs import ROOT

pytestmark = pytest.mark.filterwarnings("ignore:`torch.jit")  # which torch.distributed.optim uses
both_tiers = pytest.mark.parametrize("tier", ["snapshot", "checkpoint"])


class Loader:
    def __init__(self, **state):
        self.state = state

    def state_dict(self):
        return self.state

    def load_state_dict(self, state):
        self.state = state


def linear(value):
    model = nn.Linear(3, 2)
    for parameter in model.parameters():
        nn.init.constant_(parameter, value)
    return model


def shuffled(seed, count):
    return torch.randperm(count, generator=torch.Generator().manual_seed(seed))


@pytest.fixture
def one_rank():
    dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
    yield
    dist.destroy_process_group()


@both_tiers
@pytest.mark.parametrize(
    "state_of",
    [
        lambda rank: {"file": f"part-{rank}.jsonl", "line": 7},
        lambda rank: {"order": shuffled(rank, 10)},
        lambda rank: {"order": shuffled(rank, 4096)},
        lambda rank: {"buffer": torch.ones(rank + 1, dtype=torch.bfloat16)},
        lambda rank: {f"worker_{number}": {"seen": {number}} for number in range(rank)},
    ],
    ids=["text", "short shuffle", "long shuffle", "shape", "structure"],
)
def test_each_rank_gets_its_own_loader_back_and_the_model_is_stored_once(state_of, tier):
    saved = save([{"model": linear(5), "loader": Loader(**state_of(rank))} for rank in range(3)])
    resumed = [{"model": linear(0), "loader": Loader()} for _ in range(3)]
    load(saved, resumed, tier)
    for rank, state in enumerate(resumed):
        assert repr(state["loader"].state) == repr(state_of(rank))
        assert state["model"].weight.tolist() == [[5] * 3] * 2
    assert [one.rank_state for one in saved] == [("loader",)] * 3
    stored = [held.piece.name for one in saved for held in one.holdings if held.primary]
    assert [name for name in stored if "weight" in name] == ["/model/weight"]


@both_tiers
def test_buffers_follow_rank_0_and_leave_the_job_free_to_resize(tier):
    models = [nn.Sequential(nn.BatchNorm1d(2)) for _ in range(2)]
    for rank, model in enumerate(models):
        model[0].running_mean.fill_(rank + 1)
    saved, resumed = save([{"model": model} for model in models]), [nn.Sequential(nn.BatchNorm1d(2)) for _ in range(3)]
    load(saved, [{"model": model} for model in resumed], tier)
    assert saved[0].rank_state == ()
    assert [model[0].running_mean.tolist() for model in resumed] == [[1, 1]] * 3


def test_ranks_that_hold_different_weights_each_get_their_own():
    resumed = [{"stage": linear(0)} for _ in range(2)]
    load(save([{"stage": linear(rank + 1)} for rank in range(2)]), resumed)
    assert [state["stage"].bias.tolist() for state in resumed] == [[1, 1], [2, 2]]


@pytest.mark.parametrize(("before", "after"), [(2, 3), (2, 1), (1, 2)])
def test_value_of_each_rank_is_named_when_the_number_of_ranks_changes(before, after):
    def states(ranks, line):
        return [{"model": linear(line), "loader": Loader(part=rank, line=line)} for rank in range(ranks)]

    resumed = states(after, 0)
    with pytest.raises(RankStateError) as refusal:
        load(save(states(before, 9)), resumed)
    assert (refusal.value.names, refusal.value.ranks) == (("loader",), before)
    assert [state["loader"].state["line"] for state in resumed] == [0] * after


@pytest.mark.parametrize(("before", "after"), [(2, 3), (1, 2)])
def test_values_that_are_alike_follow_a_change_in_the_number_of_ranks(before, after):
    resumed = [{"model": linear(rank), "position": {"epoch": 0}} for rank in range(after)]
    load(save([{"model": linear(9), "position": {"epoch": 4}} for _ in range(before)]), resumed)
    assert [(state["position"], state["model"].bias.tolist()) for state in resumed] == [({"epoch": 4}, [9, 9])] * after


def test_equal_values_have_one_digest_however_they_were_made():
    word, nested = "shard", types.SimpleNamespace
    assert digest([word, word]) == digest([word, "".join(["sh", "ard"])])
    assert list({0, 8}) != list({8, 0})
    assert digest({0, 8}) == digest({8, 0}) != digest({0, 9})
    kept = [nested(scale=torch.ones(2)), nested(scale=torch.ones(2)), nested(scale=torch.zeros(2))]
    assert digest(kept[0]) == digest(kept[1]) != digest(kept[2])


def test_zero_redundancy_optimizer_resumes_with_its_moments_and_its_learning_rate(one_rank):
    from torch.distributed.optim import ZeroRedundancyOptimizer

    def new_state():
        model = linear(1)
        return {"model": model, "zero": ZeroRedundancyOptimizer(model.parameters(), torch.optim.AdamW, lr=0.1)}

    def step(state):
        state["zero"].zero_grad()
        state["model"](torch.ones(3)).square().sum().backward()
        state["zero"].step()
        state["zero"].param_groups[0]["lr"] /= 2  # as a scheduler does

    unbroken, resumed = new_state(), new_state()
    step(unbroken)
    check_supported(unbroken)
    load(saved := save([unbroken]), [resumed])
    for state in (unbroken, resumed):
        step(state)
    assert torch.equal(resumed["model"].weight, unbroken["model"].weight)
    assert (saved[0].rank_state, resumed["zero"].param_groups[0]["lr"]) == (("zero",), 0.025)


@pytest.mark.filterwarnings("ignore")
def test_fsdp1_and_an_overlapped_zero_optimizer_are_refused_with_the_fix(one_rank):
    from torch.distributed.fsdp import FullyShardedDataParallel
    from torch.distributed.optim import ZeroRedundancyOptimizer

    model = nn.Sequential(FullyShardedDataParallel(linear(1), device_id=torch.device("cpu")))
    with pytest.raises(TypeError, match=r"net uses FullyShardedDataParallel .* torch.distributed.fsdp.fully_shard"):
        check_supported({"net": model})
    zero = ZeroRedundancyOptimizer(linear(1).parameters(), torch.optim.Adam, overlap_with_ddp=True, lr=0.1)
    with pytest.raises(TypeError, match="Turn overlap_with_ddp off"):
        check_supported({"zero": zero})


@pytest.mark.parametrize("lines", [(0, 1), (0, 0)])
def test_state_that_the_release_stored_still_resumes_and_names_what_differs(monkeypatch, capsys, lines):
    from everstep.workers.own_code import own_state

    shown = subprocess.run(["git", "show", "bf00aff:workers/own_code/own_state.py"], cwd=ROOT, capture_output=True)
    if shown.returncode:
        pytest.skip("this copy lacks the repository's history")
    release = {"__name__": own_state.__name__}
    exec(shown.stdout, release)
    with monkeypatch.context() as patch:
        patch.setattr(own_state, "_Stored", release["_Stored"])  # where pickle looks for it
        flat = [release["flatten"]({"model": linear(5), "loader": Loader(line=9)}, rank, 2) for rank in range(2)]
    resumed = [{"model": linear(0), "loader": Loader(line=line)} for line in lines]
    load([types.SimpleNamespace(holdings=holdings, tensors=tensors) for holdings, tensors in flat], resumed)
    assert [(one["model"].bias.tolist(), one["loader"].state) for one in resumed] == [([5, 5], {"line": 9})] * 2
    assert capsys.readouterr().err.count("Everstep: loader differed between ranks") == (lines == (0, 1))


def test_value_that_was_found_alike_when_it_was_saved_is_restored_without_a_word(capsys):
    resumed = [{"loader": Loader(line=rank)} for rank in range(2)]
    load(save([{"loader": Loader(line=9)} for _ in range(2)]), resumed)
    assert ([one["loader"].state for one in resumed], capsys.readouterr().err) == ([{"line": 9}] * 2, "")
