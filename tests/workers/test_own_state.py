"""Where the state of a job's own code goes. The meta device stands in for a GPU."""

import pytest
import torch
import torch.distributed as dist

from everstep.workers.own_code.library import device_of_votes
from tests.support.loop_ranks import load, save


def restore(saved, into):
    load(save([saved]), [into])


def test_tensor_in_a_dict_comes_back_on_the_device_of_the_one_that_it_replaces():
    extra = {"average": torch.empty(3, device="meta"), "seen": torch.zeros(2)}
    restore({"extra": {"average": torch.ones(3), "seen": torch.ones(2), "later": torch.ones(1)}}, {"extra": extra})
    assert extra["average"].is_meta
    assert (extra["seen"].tolist(), extra["later"].tolist()) == ([1, 1], [1])


def test_parameter_in_a_dict_is_still_the_one_that_its_optimizer_trains():
    extra = {"scale": (scale := torch.nn.Parameter(torch.zeros(2)))}
    restore({"extra": {"scale": torch.nn.Parameter(torch.ones(2))}}, {"extra": extra})
    extra["scale"].sum().backward()
    torch.optim.SGD([scale], lr=0.25).step()
    assert extra["scale"].tolist() == [0.75, 0.75]


def test_model_gets_its_weights_from_the_host_so_that_its_device_holds_them_once():
    saved, model, given = torch.nn.Linear(2, 2), torch.nn.Linear(2, 2, device="meta"), {}
    model.load_state_dict = given.update
    restore({"model": saved}, {"model": model})
    assert torch.equal(given["weight"], saved.weight)


def test_state_is_brought_together_where_most_of_it_is():
    (saved,) = save([{"extra": {"step": torch.ones(1), "big": torch.empty(1 << 20, device="meta")}}])
    assert all(tensor.is_meta for tensor in saved.tensors)


@pytest.mark.parametrize("backend", [None, "gloo"])
def test_votes_stay_on_the_host_where_the_script_has_a_backend_for_it(backend, monkeypatch):
    if backend is None and torch.cuda.is_available():
        pytest.skip("the default is then NCCL")
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    dist.init_process_group(backend, store=dist.HashStore(), rank=0, world_size=1)
    try:
        assert device_of_votes({}).type == "cpu"
    finally:
        dist.destroy_process_group()


def test_votes_go_to_a_gpu_where_the_script_has_only_nccl(monkeypatch):
    monkeypatch.setattr(dist, "get_backend_config", lambda: "cuda:nccl")
    assert device_of_votes({"extra": {"step": 1}}).type == "cuda"
