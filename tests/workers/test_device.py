import os

import pytest
import torch

from everstep.workers.contract.launch import RankAssignment
from everstep.workers.contract.reports import ErrorKind
from everstep.workers.storage.store_errors import store_error
from everstep.workers.trainer.device import choose_kernels, claim_device, deterministic_kernels
from everstep.workers.trainer.errors import classify


@pytest.mark.parametrize("deterministic", [False, True])
def test_deterministic_kernels_are_chosen_only_when_asked_for(monkeypatch, deterministic):
    monkeypatch.setattr(os, "environ", {k: v for k, v in os.environ.items() if k != "CUBLAS_WORKSPACE_CONFIG"})
    try:
        choose_kernels(deterministic)
        assert torch.are_deterministic_algorithms_enabled() == deterministic
        assert not torch.is_deterministic_algorithms_warn_only_enabled()
        assert os.environ.get("CUBLAS_WORKSPACE_CONFIG") == ":4096:8", "a replay needs it either way"
        with deterministic_kernels(torch.device("cuda")):
            assert torch.are_deterministic_algorithms_enabled()
        assert torch.are_deterministic_algorithms_enabled() == deterministic
    finally:
        torch.use_deterministic_algorithms(False)


def test_gpu_trainer_selects_its_own_among_the_jobs_gpus_on_its_node(monkeypatch):
    selected = []
    monkeypatch.setattr(torch.cuda, "set_device", selected.append)
    assert [claim_device(RankAssignment(5, "GPU-b"), ["GPU-a", "GPU-b"])] == selected == [torch.device("cuda", 1)]


def test_store_that_is_away_is_not_taken_for_a_bug_in_the_job():
    error = store_error("s3://bucket/run", "the store did not answer in time")
    assert classify(error, while_waiting=False) == (ErrorKind.COMMUNICATION, f"StoreError: {error}")


@pytest.mark.parametrize(
    ("error", "kind"),
    [
        (torch.distributed.DistBackendError("NCCL error\nCuda failure 2 'out of memory'"), ErrorKind.OUT_OF_MEMORY),
        (torch.AcceleratorError("CUDA error: out of memory"), ErrorKind.OUT_OF_MEMORY),
        (RuntimeError("CUDA error: CUBLAS_STATUS_ALLOC_FAILED when calling cublasCreate"), ErrorKind.OUT_OF_MEMORY),
        (RuntimeError("cuDNN error: CUDNN_STATUS_EXECUTION_FAILED"), ErrorKind.DEVICE),
    ],
)
def test_errors_of_a_gpus_libraries_are_taken_for_neither_the_network_nor_a_bug(error, kind):
    assert classify(error, while_waiting=True)[0] is kind


def test_replay_of_a_model_with_no_deterministic_kernel_names_the_setting_that_helps():
    advice = r"put_ has no deterministic form\. Set health\.verify_every_steps to 0"
    with pytest.raises(RuntimeError, match=advice), deterministic_kernels(torch.device("cuda")):
        torch.zeros(2).put_(torch.tensor([0]), torch.ones(1))


def test_nccl_sums_repeatably_unless_the_user_says_otherwise(monkeypatch):
    for given, expected in (({}, "0"), ({"NCCL_NVLS_ENABLE": "1"}, "1")):
        monkeypatch.setattr(os, "environ", given)
        choose_kernels(deterministic=False)
        assert given["NCCL_NVLS_ENABLE"] == expected
