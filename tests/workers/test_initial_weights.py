import dataclasses
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from safetensors.torch import save_file

from everstep.workers.contract.config import ModelConfig, ModelSource
from everstep.workers.contract.errors import InputError
from everstep.workers.models import build
from everstep.workers.models.initial_weights import initial_weights
from everstep.workers.state.pieces import Piece
from everstep.workers.state.tensor_files import to_bf16_bits
from tests.support.specs import architecture, start_run, tiny_spec

SHAPE = architecture(initializer_range=0.05)
WIDE = architecture(initializer_range=0.05, intermediate_size=600, hidden_size=520, num_hidden_layers=1)
MATRIX = Piece.whole("model.layers.0.mlp.up_proj.weight", (600, 520))


def weights(piece, seed=0, folder=None, shape=SHAPE):
    model = ModelConfig(ModelSource(str(folder)), folder is not None, {}, shape if folder else WIDE)
    found = np.full(piece.shape, np.nan, np.float32)
    for part, values in initial_weights(SimpleNamespace(model=model, train=SimpleNamespace(seed=seed)), [piece], None):
        found[part.within(piece)] = values
    return found


def save_pretrained(folder, dtype=torch.float32):
    generator = torch.Generator().manual_seed(0)
    tensors = {found.name: torch.randn(found.shape, generator=generator).to(dtype) for found in SHAPE.parameters()}
    save_file(tensors, folder / "model.safetensors")
    return tensors


def spans(total):
    ends = st.integers(0, total) | st.sampled_from([255, 256, 257, 512])
    return st.lists(ends, min_size=2, max_size=2, unique=True).map(lambda pair: range(*sorted(pair)))


@settings(max_examples=30)
@given(spans(600), spans(515))
def test_random_weights_are_the_same_however_they_are_cut(rows, columns):
    piece = MATRIX.narrow(0, rows).narrow(1, columns)
    assert np.array_equal(weights(piece), weights(MATRIX)[piece.within(MATRIX)])


def test_matrices_are_normal_with_the_configs_deviation_and_norms_are_one():
    values = weights(MATRIX)
    assert (values.mean(), values.std()) == pytest.approx((0, 0.05), abs=3e-4)
    assert (abs(values) > 0.1).mean() == pytest.approx(0.0455, abs=2e-3)
    assert (weights(Piece.whole("model.norm.weight", (520,))) == 1).all()


def test_seeds_names_and_blocks_are_independent():
    first, others = (
        weights(MATRIX),
        [weights(MATRIX, seed=1), weights(Piece.whole(MATRIX.name.replace("up", "gate"), MATRIX.shape))],
    )
    blocks = [values[:256, :256].ravel() for values in (first, first[256:], first[:, 256:], *others)]
    assert abs(np.corrcoef(blocks) - np.eye(5)).max() < 0.02


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16])
def test_part_of_a_pretrained_tensor_is_read_exactly(tmp_path, dtype):
    name = "model.layers.3.mlp.down_proj.weight"
    tensor = save_pretrained(tmp_path, dtype)[name]
    piece = Piece(name, tuple(tensor.shape), (3, 34), (11, 33))
    assert np.array_equal(weights(piece, folder=tmp_path), tensor[3:14, 34:].float())


@pytest.mark.parametrize(
    ("changes", "length", "problem"),
    [
        ({"tie_word_embeddings": False}, None, "lack lm_head.weight.*tie_word_embeddings"),
        ({"intermediate_size": 64}, None, r"as \(67, 32\), but its config needs \(64, 32\)"),
        *(({}, length, "model.safetensors is not a safetensors file") for length in (0, 5, 100, -1)),
    ],
)
def test_pretrained_weights_that_do_not_fit_or_are_cut_short_are_refused(tmp_path, changes, length, problem):
    save_pretrained(tmp_path)
    path = tmp_path / "model.safetensors"
    path.write_bytes(path.read_bytes()[:length])
    with pytest.raises(InputError, match=problem):
        weights(MATRIX, folder=tmp_path, shape=architecture(**changes))


def test_bf16_rounding_equals_torchs_around_every_value():
    tails = np.array([0, 1, 0x7FFF, 0x8000, 0x8001, 0xFFFF], np.uint32)
    values = (np.arange(1 << 16, dtype=np.uint32)[:, None] << 16 | tails).view(np.float32)
    found, expected = torch.from_numpy(to_bf16_bits(values)).view(torch.bfloat16), torch.from_numpy(values).bfloat16()
    torch.testing.assert_close(found, expected, rtol=0, atol=0, equal_nan=True)


def test_norm_that_a_models_rules_pass_over_begins_as_ones(tmp_path, monkeypatch):
    model = start_run(tiny_spec(tmp_path)).model
    weights = tuple(dataclasses.replace(found, initial=()) for found in model.architecture.weights)
    model = dataclasses.replace(model, architecture=dataclasses.replace(model.architecture, weights=weights))
    monkeypatch.setattr(build, "initialise_module", lambda *_: None)
    ((_, values),) = build.draw(model, 0, [Piece.whole("model.norm.weight", (model.architecture.hidden_size,))])
    assert (values == 1).all()
