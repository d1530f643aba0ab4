import platform

import pytest
import torch

from everstep.workers.kernels import linear as products


@pytest.mark.parametrize("uses_onednn", [False, True])
def test_large_product_and_its_gradients_are_right_with_either_cpu_kernel(monkeypatch, uses_onednn):
    monkeypatch.setattr(products, "USES_ONEDNN", uses_onednn)
    torch.manual_seed(0)
    layer = products.Linear(256, 288, bias=False)
    inputs, weight, layer.matmuls = torch.randn(2, 160, 256, requires_grad=True), layer.weight, products.Matmuls()
    torch.nn.init.normal_(weight)
    gradient = torch.randn(2, 160, 288)
    with torch.profiler.profile() as profile:
        outputs = layer(inputs)
        found = outputs, *torch.autograd.grad(outputs, (inputs, weight), gradient)
    assert sum(event.name == "mkldnn::_linear_pointwise" for event in profile.events()) == 3 * uses_onednn
    exact = inputs.double() @ weight.double().T
    expected = exact.float(), *torch.autograd.grad(exact, (inputs, weight), gradient.double())
    torch.testing.assert_close(found, expected, rtol=0, atol=2e-4)


@pytest.mark.parametrize(
    ("name", "has_avx512", "expected"),
    [("AMD EPYC", True, True), ("AMD EPYC", False, False), ("Intel Xeon", True, False)],
)
def test_onednn_is_chosen_only_where_it_is_the_faster(name, has_avx512, expected):
    assert {"cpu_name", "avx512_f"} <= torch.cpu.get_capabilities().keys() or platform.machine() != "x86_64"
    assert products.prefers_onednn({"cpu_name": name, "avx512_f": has_avx512}) is expected
