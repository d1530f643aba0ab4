"""What an export keeps of the model that the run began from, and the memory that weights take on their way."""

import json
import tracemalloc

import pytest
from transformers import GenerationConfig

from everstep.workers.contract.layout import Layout
from everstep.workers.models.export import export_model
from everstep.workers.models.initial_weights import initial_weights
from everstep.workers.state.pieces import Piece
from tests.support.local_training import LocalJob
from tests.support.models import save_model
from tests.support.specs import TINY, start_run, tiny_spec

ONE_STEP = {"steps": 1, "warmup_steps": 0, "global_batch_size": 1}


def peak_bytes(action):
    tracemalloc.start()
    try:
        action()
        return tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()


def trained(config, warm_parent):
    with LocalJob(config, warm_parent) as job:
        job.launch(Layout()).finish()
        return job.save()


@pytest.mark.slow
@pytest.mark.parametrize(("own_stops", "stops"), [([7, 0], [7, 0]), ([7], 0)], ids=["same", "other tokenizer"])
def test_export_keeps_the_models_sampling_and_stop_tokens(tmp_path, warm_parent, own_stops, stops):
    model, own = save_model(tmp_path, TINY), tmp_path / "pretrained/generation_config.json"
    own.write_text(json.dumps({"eos_token_id": own_stops, "do_sample": True, "temperature": 0.6}))
    config = start_run(tiny_spec(tmp_path, model=model, train=ONE_STEP))
    own.unlink()
    export_model(config, trained(config, warm_parent), tmp_path / "model")
    kept = GenerationConfig.from_pretrained(tmp_path / "model")
    assert (kept.eos_token_id, kept.temperature) == (stops, 0.6)


@pytest.mark.slow
def test_neither_loading_a_part_nor_exporting_holds_the_whole_model(tmp_path, warm_parent):
    model = save_model(tmp_path, TINY | {"hidden_size": 128, "intermediate_size": 1024, "num_hidden_layers": 16})
    config = start_run(tiny_spec(tmp_path, model=model, train=ONE_STEP))
    checkpoint, model_bytes = trained(config, warm_parent), 4 * config.model.architecture.parameter_count()
    assert peak_bytes(lambda: export_model(config, checkpoint, tmp_path / "model")) < model_bytes / 4
    matrix = Piece.whole("model.layers.3.mlp.up_proj.weight", (1024, 128))
    assert peak_bytes(lambda: list(initial_weights(config, [matrix.narrow(0, range(256))], None))) < 4 * matrix.size
