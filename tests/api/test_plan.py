"""`everstep plan`, its route and its page."""

import json
import re
import subprocess
import sys

import pytest
import yaml
from playwright.sync_api import expect

from everstep.api.client import Client
from everstep.workers.storage.json_lines import append_lines
from everstep.workers.storage.output import Output
from tests.support.browser import browse_fixture, chromium_fixture  # noqa: F401
from tests.support.specs import TINY, start_run, tiny_spec

LLAMA_8B = TINY | {"vocab_size": 128256, "hidden_size": 4096, "intermediate_size": 14336, "num_hidden_layers": 32}
LLAMA_8B |= {"num_attention_heads": 32, "num_key_value_heads": 8, "tie_word_embeddings": False}
GPT = {"model_type": "gpt2", "n_embd": 4096, "n_layer": 36, "n_head": 32, "n_positions": 2048}
FIXED_NAMES = {"dp", "tp", "pp", "cp", "ep", "zero", "micro_batch_size", "recompute"}
FIXED_NAMES |= {"memory_bytes", "step_seconds", "tokens_per_second", "mfu"}


def document(folder, config=LLAMA_8B):
    """Its model has no weights and no tokenizer, and its data does not exist."""
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "config.json").write_text(json.dumps(config))
    data = {"train": "/nowhere/corpus.txt", "seq_len": 2048}
    return {"name": "big", "model": str(folder), "data": data, "train": {"global_batch_size": 512}}


@pytest.fixture
def plan(everstep, tmp_path):
    def plan(*arguments, config=LLAMA_8B):
        (tmp_path / "job.yaml").write_text(yaml.safe_dump(document(tmp_path / "model", config)))
        return everstep("plan", tmp_path / "job.yaml", *arguments)

    return plan


def pins(**fields):
    return [word for name, value in fields.items() for word in ("--set", f"parallel.{name}={value}")]


def test_layouts_come_best_first_with_parts_that_add_up_and_a_cost(plan):
    report = json.loads(plan("--cluster", "16x8:h100-80gb", "--tokens", "1.5T", "--price", 2, "--json").out)
    layouts = report["layouts"]
    assert (report["parameters"], len(layouts)) == (8_030_261_248, 10)
    assert layouts == sorted(layouts, key=lambda layout: layout["step_seconds"])
    for layout in layouts:
        assert layout.keys() >= FIXED_NAMES
        assert layout["dp"] * layout["tp"] * layout["pp"] * layout["cp"] == 128
        assert layout["memory_bytes"] == sum(layout["memory_parts"].values()) < 80e9
        assert layout["step_seconds"] == pytest.approx(sum(layout["step_parts"].values()))
        assert layout["tokens_per_second"] == pytest.approx(512 * 2048 / layout["step_seconds"])
        assert layout["dollars"] == pytest.approx(1.5e12 / layout["tokens_per_second"] / 3600 * 128 * 2)
        assert 0.2 < layout["mfu"] < 0.6


def test_table_says_why_the_winner_wins(plan):
    outcome = plan("--cluster", "2x8:a100-80gb", "--set", "train.steps=1000")
    words = " ".join(outcome.out.split())
    assert outcome.status == 0
    for part in ("1,048,576,000 tokens", "mfu days dollars", "slower, mostly from", "in GB: weights"):
        assert part in words


def test_when_nothing_fits_each_change_that_is_offered_works(plan):
    pinned = pins(zero=0, tp=1, pp=1)
    outcome = plan("--cluster", "1x8:a100-80gb", *pinned, "--json")
    report = json.loads(outcome.out)
    assert (outcome.status, report["layouts"]) == (1, [])
    assert "No layout fits in memory" in report["why"]
    unpin, offload, gpu = report["changes"]
    assert unpin.startswith("Set parallel.zero to ")
    assert plan("--cluster", "1x8:a100-80gb", *pinned, *pins(zero=unpin[-2])).status == 0
    assert "parallel.offload to cpu" in offload
    assert plan("--cluster", "1x8:a100-80gb", *pinned, *pins(offload="cpu")).status == 0
    assert plan("--cluster", f"1x8:{gpu.split()[1]}", *pinned).status == 0


def test_fewest_nodes_that_would_do_are_named(plan):
    enough = int(re.search(r"Use (\d+) nodes of 1", plan("--cluster", "1x1:a100-40gb").out)[1])
    fewer, named = (
        json.loads(plan("--cluster", f"{nodes}x1:a100-40gb", "--json").out) for nodes in (enough - 1, enough)
    )
    assert (bool(named["layouts"]), named["notes"]) == (True, [])
    assert "`auto` never plans on" in fewer["notes"][0]


def test_layout_that_the_model_cannot_have_is_marked(plan):
    arguments = "--cluster", "8x8:a100-80gb", "--json"
    own, split = (json.loads(plan(*arguments, *more, config=GPT).out) for more in ((), pins(tp=4)))
    assert (own["layouts"][0]["runs_in_everstep"], own["notes"]) == (True, [])
    assert not split["layouts"][0]["runs_in_everstep"]
    assert "transformers has no TP plan for it" in split["notes"][0]
    assert split["changes"][0] == "Set parallel.tp to 1."


def test_bytes_for_each_parameter_are_an_input(plan):
    arguments = "--cluster", "8x8:h200", "--bytes-per-parameter", "2,2,12", *pins(zero=1, tp=1, pp=1), "--json"
    parts = json.loads(plan(*arguments, config=GPT).out)["layouts"][0]["memory_parts"]
    assert parts["weights"] + parts["gradients"] + parts["optimizer"] == pytest.approx(31.4e9, rel=0.01)


@pytest.mark.parametrize(
    ("settings", "rows"),
    [
        (['changes=[{"at_step": 901, "set": {"train.global_batch_size": 640}}]'], 900 * 512 + 100 * 640),
        (['changes=[{"at_step": 901, "set": {"train.steps": 2000}}]'], 2000 * 512),
        (["train.batch_ramp={start: 256, steps: 2}"], 256 + 384 + 998 * 512),
    ],
)
def test_budget_follows_the_batch_and_the_length_as_they_change(plan, settings, rows):
    arguments = [word for setting in ("train.steps=1000", *settings) for word in ("--set", setting)]
    assert json.loads(plan("--cluster", "1x8:h200", *arguments, "--json").out)["tokens"] == rows * 2048


@pytest.mark.parametrize(
    ("arguments", "config", "note"),
    [
        (("1x8:v100-32gb", "--set", "train.precision=bf16"), TINY, "has no bf16"),
        (("1x8:v100-32gb",), TINY, "With train.precision fp16"),
        (("1x8:a100-80gb", "--set", "train.precision=fp8"), TINY, "has no fp8 units"),
        (("1x8:h100-80gb", "--tflops", "7.1208"), TINY, "0.01 times the table's figure"),
        (("64x8:h100-80gb", "--set", "data.seq_len=64"), TINY, "for much less money"),
    ],
)
def test_notes_say_what_the_figures_hide(plan, arguments, config, note):
    assert note in " ".join(json.loads(plan("--cluster", *arguments, "--json", config=config).out)["notes"])


def test_layout_that_fits_only_with_fewer_bytes_than_the_engines_is_marked(plan):
    report = json.loads(plan("--cluster", "1x1:h100-80gb", "--bytes-per-parameter", "2,2,2", "--json").out)
    assert not report["layouts"][0]["runs_in_everstep"]


def test_doctors_report_with_no_measurement_is_refused(plan, tmp_path):
    (tmp_path / "doctor.json").write_text('{"ok": true, "checks": []}')
    assert "has no measurement" in plan("--cluster", "1x8:h200", "--doctor", tmp_path / "doctor.json").err


def test_doctors_report_calibrates_a_plan(plan, tmp_path):
    checks = [
        {"check": "device", "flops_per_second": 3e14},
        {"check": "all_reduce", "nodes": 2, "bytes_per_second": 2e9},
    ]
    (tmp_path / "doctor.json").write_text(json.dumps({"ok": True, "checks": checks}))
    arguments = "--cluster", "2x8:h100-80gb", "--json"
    measured = plan(*arguments, "--doctor", tmp_path / "doctor.json").out
    assert measured == plan(*arguments, "--tflops", 300, "--network-gbps", 20).out != plan(*arguments).out


@pytest.mark.parametrize(
    ("arguments", "config", "reason"),
    [
        (("--cluster", "16:h100"), TINY, "Write it as NODESxGPUS:NAME"),
        (("--cluster", "0x8:h100"), TINY, "Write it as NODESxGPUS:NAME"),
        (("--cluster", "1x8:a100"), TINY, "Use one of a100-40gb, a100-80gb."),
        (("--tokens", "lots"), TINY, 'tokens cannot be "lots"'),
        (("--network-gbps", "nan"), TINY, 'network_gbps cannot be "nan"'),
        (("--bytes-per-parameter", "16"), TINY, "such as 2,2,12"),
        (("--doctor", "/nowhere.json"), TINY, "everstep doctor --json"),
        (("--cluster", "1x8:h200", *pins(tp=3)), TINY, "4 attention heads"),
        (("--cluster", "1x8:h200"), GPT | {"n_head": 0}, "n_head is 0"),
        (("--cluster", "1x8:h200", "--set", "model.overrides.n_layr=2"), GPT, "model.overrides.n_layr"),
    ],
)
def test_bad_input_is_explained(plan, arguments, config, reason):
    outcome = plan(*arguments, config=config)
    assert outcome.status == 2
    assert reason in outcome.err


def test_plan_of_a_gpt_loads_no_torch_and_starts_no_process(tmp_path):
    (tmp_path / "job.json").write_text(json.dumps(document(tmp_path, GPT)))
    program = "import sys, subprocess; sys.modules['torch'] = subprocess.run = None; import everstep.api.cli.main as m"
    arguments = "plan", tmp_path / "job.json", "--cluster", "1x8:h200"
    subprocess.run([sys.executable, "-c", f"{program}; m.main()", *arguments], check=True, capture_output=True)


def test_live_cluster_is_planned_for_by_the_service(served, plan, tmp_path):
    report = json.loads(plan("--json", "--tokens", "1M", config=TINY).out)
    assert (report["cluster"], report["precision"], report["tokens"]) == ("3x2:cpu", "fp32", 10**6)
    named = Client().plan(document(tmp_path), cluster="2x8:h200", top=2)
    assert named == json.loads(plan("--cluster", "2x8:h200", "--top", 2, "--json").out)


def test_route_reads_only_what_a_job_of_the_caller_could(http, user, tmp_path):
    ann, own, closed = user("ann"), tmp_path / "users/ann/model", tmp_path / "closed"

    def status(caller, body, **terms):
        return caller.post("/v1/plan", json=body, params={"cluster": "1x8:h200", "top": 1, **terms}).status_code

    assert status(ann, document(own)) == status(http, document(closed)) == 200
    assert status(ann, document(closed)) == status(user("vic", role="viewer"), document(own)) == 403
    assert status(ann, document(own) | {"model": {"from": str(own), "trust_remote_code": True}}) == 403
    assert status(ann, document(own), tokens="lots") == status(ann, {"name": "big"}) == status(ann, []) == 422
    (own / "config.json").unlink()
    (own / "config.json").symlink_to(closed / "config.json")
    assert status(ann, {"model": str(own)}) == 403


@pytest.mark.slow
def test_page_ranks_layouts_shows_their_parts_and_says_what_to_change(served, browse, tmp_path):
    dashboard = browse(served)
    page = dashboard.page
    dashboard.log_in("secret")
    dashboard.link("Plan").click()
    page.get_by_label("Job spec").fill(yaml.safe_dump(document(tmp_path) | {"parallel": {"pp": 2}}))
    page.get_by_label("Token budget").fill("1T")

    def rank(cluster):
        page.get_by_role("textbox", name="Cluster").fill(cluster)
        dashboard.button("Rank layouts").click()

    rank("16x8:h100-80gb")
    choices = dashboard.region("Layouts").get_by_role("button")
    expect(choices).to_have_count(10)
    expect(dashboard.region("Layouts")).to_contain_text("$")
    expect(dashboard.region("Memory")).to_contain_text("Activations")
    choices.filter(has_text="PP").first.click()
    expect(dashboard.region("Step")).to_contain_text("Pipeline bubble")
    rank("1x1:a100-40gb")
    expect(dashboard.region("Layouts")).to_contain_text("nodes of 1.")
    rank("lots")
    expect(page.get_by_role("alert")).to_contain_text("NODESxGPUS:NAME")


def test_plan_names_the_protection_and_the_host_memory_that_gives_the_next_level(plan):
    def protection(gigabytes):
        arguments = "--cluster", "2x8:h100-80gb", "--host-gb-per-gpu", gigabytes, "--json"
        return json.loads(plan(*arguments, *pins(zero=3, shard_size=16, tp=1, pp=1)).out)["protection"]

    found, summaries = protection(1), []
    while found["next_level"]:
        needed = found["next_level_host_bytes"] / 8e9
        assert protection(0.99 * needed)["summary"] == found["summary"]
        promised, found = found["next_level"], protection(1.01 * needed)
        assert found["summary"] == promised
        summaries.append(promised)
    assert len(set(summaries)) == 5
    assert found["host_bytes"] == pytest.approx(7 * 12 * 8_030_261_248 / 2)
    assert found["standby_bytes"] == 1_500_000_000


@pytest.mark.parametrize(
    ("noise_scale", "words"),
    [
        (2560, "about 2,560 tokens, or 80 rows, against a batch of 8. At the first layout's rows a replica"),
        (256, "in 75% of the steps, for 150% of the tokens"),
        (64, "The batch is past that"),
        (None, "has no gradient noise scale"),
    ],
)
def test_plan_of_a_runs_output_says_where_more_replicas_stop_paying(everstep, tmp_path, noise_scale, words):
    output = Output(start_run(tiny_spec(tmp_path)).output)
    append_lines(output.steps, [{"step": 1, "generation": 1, "noise_scale": noise_scale}])
    outcome = everstep("plan", output.root, "--cluster", "1x2:h100-80gb")
    assert words in " ".join(outcome.out.split())
