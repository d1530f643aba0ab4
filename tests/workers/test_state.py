"""Sharding, snapshots and checkpoints: whatever is saved on one layout comes back on any other, or is refused."""

import dataclasses
import json
import mmap
import shutil
import sys
import zlib
from pathlib import Path

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from safetensors.torch import load_file

from everstep.api.cli.main import main
from everstep.workers.contract.config import Precision
from everstep.workers.contract.errors import DamagedStateError, InputError
from everstep.workers.contract.layout import Layout
from everstep.workers.contract.snapshots import CheckpointId, ShardId, SnapshotId
from everstep.workers.models import export
from everstep.workers.records.run_record import require_record
from everstep.workers.state import checkpoint_files
from everstep.workers.state.checkpoint_files import CheckpointFiles
from everstep.workers.state.checkpoints import list_checkpoints, remove_files, surplus_files
from everstep.workers.state.pieces import Piece
from everstep.workers.state.reader import read_parts, read_piece
from everstep.workers.state.sharding import SCALARS, computed_piece, state_of, weights_of
from everstep.workers.state.snapshot import SlotMap, SnapshotShard, bytes_of
from everstep.workers.storage.generations import Generations
from everstep.workers.storage.output import Output
from everstep.workers.trainer.resilience.copiers import HostCopier
from everstep.workers.trainer.resilience.verification import checksums_of, checksums_on_device
from tests.support.specs import architecture, start_run, tiny_spec

SPECK = architecture(vocab_size=3, hidden_size=4, intermediate_size=3, num_hidden_layers=1, num_attention_heads=2)
shapes = st.builds(
    architecture,
    vocab_size=st.integers(4, 23),
    hidden_size=st.just(8),
    intermediate_size=st.integers(4, 13),
    num_hidden_layers=st.integers(3, 4),
    num_key_value_heads=st.just(4),
    tie_word_embeddings=st.booleans(),
)
layouts = st.builds(Layout, dp=st.sampled_from([1, 2, 3, 5]), tp=st.sampled_from([1, 2, 4]), pp=st.integers(1, 3))


def true_values(piece, step=1):
    whole = np.random.default_rng([step, zlib.crc32(piece.name.encode())]).random(piece.global_shape, np.float32)
    return whole[piece.within(Piece.whole(piece.name, piece.global_shape))].copy()


def pieces_of(shape, layout, rank):
    return [held.piece for held in state_of(shape, layout, rank)]


def filled_slot(shape, layout, rank, step=1):
    slot_map = SlotMap(state_of(shape, layout, rank))
    slot = mmap.mmap(-1, slot_map.size_bytes)
    state = [torch.from_numpy(true_values(piece, step)) for piece in slot_map.pieces]
    assert HostCopier().start(state, checksums_of(state), slot, slot_map)
    return slot


def snapshot_shard(shape, layout, rank, slot):
    return SnapshotShard(shape, ShardId(SnapshotId(1, 1), layout, rank), bytes_of(slot))


def snapshot(shape, layout, step=1):
    ranks = range(layout.devices)
    return [snapshot_shard(shape, layout, rank, filled_slot(shape, layout, rank, step)) for rank in ranks]


def save(output, shards, checkpoint, commit=True):
    files = CheckpointFiles(output, checkpoint)
    entries = [
        files.write_shard(rank, [held.piece for held in shard.holdings if held.primary], shard)
        for rank, shard in enumerate(shards)
    ]
    indexes = [files.write_index(node, entries[node::2]) for node in range(2)]
    if commit:
        files.commit(indexes)
    return files


def verify(files):
    for shard in files.open():
        shard.verify()


def flipped(content, position, mask=1):
    return content[:position] + bytes([content[position] ^ mask]) + content[position + 1 :]


@pytest.fixture(autouse=True)
def no_waiting_for_the_disk(monkeypatch):
    monkeypatch.setattr("os.fsync", lambda descriptor: None)


@settings(max_examples=40)
@given(
    shapes | st.just(architecture(model_type="mixtral", num_local_experts=4, hidden_size=8, num_key_value_heads=4)),
    layouts
    | st.builds(
        Layout,
        dp=st.sampled_from([2, 6]),
        cp=st.just(2),
        ep=st.sampled_from([1, 2, 4]),
        zero=st.integers(0, 3),
        shard_size=st.sampled_from([None, 2, 4]),
    ),
)
def test_primary_pieces_tile_each_tensor_exactly_once(shape, layout):
    counts = {piece.name: np.zeros(piece.shape, int) for piece in pieces_of(shape, Layout(), 0)}
    holdings = [held for rank in range(layout.devices) for held in state_of(shape, layout, rank)]
    primaries = [held.piece for held in holdings if held.primary]
    for piece in primaries:
        counts[piece.name][piece.within(Piece.whole(piece.name, piece.global_shape))] += 1
    assert all((count == 1).all() for count in counts.values())
    assert sum(piece.size for piece in primaries) == 3 * shape.parameter_count() + sum(piece.size for piece in SCALARS)
    assert {held.piece for held in holdings} == set(primaries)


@settings(max_examples=30)
@given(shapes, st.integers(1, 11), st.sampled_from([1, 2, 4]))
def test_replicas_hold_the_rows_that_torch_chunk_gives(shape, dp, tp):
    ranks = range(tp - 1, dp * tp, tp)
    held = [holding.piece for rank in ranks for holding in weights_of(shape, Layout(dp=dp, tp=tp), rank)]
    for parameter in shape.parameters():
        part = computed_piece(parameter, Layout(tp=tp), tp - 1)
        chunks = (torch.arange(part.shape[0]) + part.offset[0]).chunk(dp)
        rows = [(piece.offset[0], piece.shape[0]) for piece in held if piece.name == parameter.name]
        assert rows == [(int(chunk[0]), len(chunk)) for chunk in chunks]


@pytest.mark.parametrize("from_storage", [False, True])
@settings(max_examples=10)
@given(shape=shapes, before=layouts, after=layouts, data=st.data())
def test_state_saved_on_any_layout_is_read_on_any_other(tmp_path_factory, from_storage, shape, before, after, data):
    shards = snapshot(shape, before)
    if from_storage:
        shards = save(Output(tmp_path_factory.mktemp("out")), shards, CheckpointId(1, 1)).open()
    shards = data.draw(st.permutations(shards))
    for rank in data.draw(st.sets(st.integers(0, after.devices - 1), min_size=1, max_size=3)):
        wanted = {piece.name: piece for piece in pieces_of(shape, after, rank)}
        found = {name: np.full(piece.shape, np.nan, np.float32) for name, piece in wanted.items()}
        for part, values in read_parts(list(wanted.values()), shards, "state"):
            found[part.name][part.within(wanted[part.name])] = values
        assert all(np.array_equal(found[name], true_values(piece)) for name, piece in wanted.items())


def test_reader_opens_no_shard_beyond_those_it_needs():
    shards = iter(snapshot(SPECK, Layout(dp=2)))
    list(read_parts(pieces_of(SPECK, Layout(dp=2), 0), shards, "state"))
    assert len(list(shards)) == 1


@pytest.mark.parametrize(
    ("shape", "problem"), [((4,), "state lacks model.norm.weight"), ((2,), r"as \(4,\), not \(2,\)")]
)
def test_reader_refuses_state_that_is_incomplete_or_of_another_shape(shape, problem):
    first_half = snapshot(SPECK, Layout(dp=2))[0]
    with pytest.raises(DamagedStateError, match=problem):
        read_piece(Piece.whole("model.norm.weight", shape), [first_half, first_half], "state")


def test_any_flipped_bit_of_a_snapshot_is_found():
    slot, slot_map = filled_slot(SPECK, Layout(), 0), SlotMap(state_of(SPECK, Layout(), 0))
    shard = snapshot_shard(SPECK, Layout(), 0, slot)
    for number, (piece, start) in enumerate(zip(slot_map.pieces, slot_map.starts, strict=True)):
        shard.read(piece, piece)
        for position in [*range(4 * number, 4 * number + 4), *range(start, start + piece.size_bytes)]:
            for bit in range(8):
                slot[position] ^= 1 << bit
                with pytest.raises(DamagedStateError):
                    shard.read(piece, piece)
                slot[position] ^= 1 << bit


def test_checksums_taken_on_a_device_equal_those_taken_on_the_host():
    pieces = SlotMap(state_of(architecture(), Layout(dp=5), 4)).pieces
    state = [-torch.from_numpy(true_values(piece)) for piece in pieces]
    assert torch.equal(checksums_on_device(state), checksums_of(state))


def test_shard_files_open_with_safetensors(tmp_path):
    for shard in save(Output(tmp_path), snapshot(SPECK, Layout(dp=5, tp=2)), CheckpointId(1, 1)).open():
        tensors = load_file(shard.path)
        assert len(tensors) == len(shard.pieces)
        assert all(np.array_equal(tensors[piece.name], true_values(piece)) for piece in shard.pieces)


def test_a_flipped_byte_anywhere_in_a_checkpoint_is_found_and_its_file_named(tmp_path):
    shards = snapshot(SPECK, Layout(dp=2))
    for shard in shards:
        shard.holdings = shard.holdings[:2]  # small enough to try every byte
    files = save(Output(tmp_path), shards, CheckpointId(1, 1))
    for path in files.paths():
        content = path.read_bytes()
        with open(path, "r+b", buffering=0) as file:
            for position in range(len(content)):
                file.seek(0)
                file.write(flipped(content, position, 1 << position % 8))
                with pytest.raises(DamagedStateError) as caught:
                    verify(files)
                assert caught.value.where == str(path)
        path.write_bytes(content)
    verify(files)


@pytest.mark.parametrize("damage", [Path.unlink, lambda path: path.write_bytes(b"")])
def test_file_that_goes_while_it_is_read_is_named(tmp_path, damage):
    (shard,) = save(Output(tmp_path), snapshot(SPECK, Layout()), CheckpointId(1, 1)).open()
    shard.check_header()
    damage(shard.path)
    with pytest.raises(DamagedStateError, match=shard.path.name):
        shard.read(shard.pieces[0], shard.pieces[0])


def test_later_format_is_refused_and_not_taken_for_damage(tmp_path, monkeypatch):
    with monkeypatch.context() as later:
        later.setattr(checkpoint_files, "FORMAT_VERSION", 2)
        files = save(Output(tmp_path), snapshot(SPECK, Layout()), CheckpointId(1, 1))
    with pytest.raises(InputError, match=r"manifest\.json has format version 2.*Upgrade Everstep"):
        files.open()


def test_half_written_checkpoint_is_not_listed_and_its_step_can_be_saved_again(tmp_path):
    output, shards = Output(tmp_path), snapshot(SPECK, Layout())
    save(output, shards, CheckpointId(1, 1))
    half = save(output, shards, CheckpointId(2, 1), commit=False)
    Path(f"{half.manifest}.0a1b2c3d.partial").write_text("{")
    assert list_checkpoints(output) == [CheckpointId(1, 1)]
    verify(save(output, shards, CheckpointId(2, 2)))
    assert list_checkpoints(output) == [CheckpointId(1, 1), CheckpointId(2, 2)]


def test_what_an_old_generation_saved_past_the_resume_step_is_ignored(tmp_path):
    output, shards = Output(tmp_path), snapshot(SPECK, Layout())
    for resume_step in (0, 2):
        Generations(output).claim(resume_step)
    for step, generation in [(2, 1), (3, 2), (3, 1), (4, 1)]:
        save(output, shards, CheckpointId(step, generation))
    assert list_checkpoints(output) == [CheckpointId(2, 1), CheckpointId(3, 2)]


@settings(max_examples=40)
@given(st.sets(st.builds(CheckpointId, st.integers(1, 4), st.integers(1, 3), st.sampled_from("0a"))), st.data())
def test_pruning_spares_kept_newer_and_later_generations_files(tmp_path_factory, others, data):
    output = Output(tmp_path_factory.mktemp("out"))
    generations = Generations(output)
    generations.claim(0), generations.claim(4)
    present = sorted(others | {CheckpointId(2, 1)})
    kept = data.draw(st.sets(st.sampled_from([found for found in present if found.generation <= 2]), min_size=1))
    shards = snapshot(SPECK, Layout())
    paths = {found: set(save(output, shards, found).paths()) for found in present}
    surplus, newest = surplus_files(output, kept, generations), max(kept).step
    doomed = {found for found in present if found not in kept and found.step <= newest and found.generation <= 2}
    assert set(surplus) == {path for found in doomed for path in paths[found]}
    assert all(path.name.endswith("manifest.json") for path in surplus[: len(doomed)])
    remove_files(surplus)
    spared = [CheckpointFiles(output, found) for found in present if found not in doomed]
    assert set(output.checkpoints.iterdir()) == {files.folder for files in spared}
    assert all(set(files.paths()) == paths[files.id] for files in spared)


@pytest.fixture(scope="module")
def saved_run(tmp_path_factory):
    folder = tmp_path_factory.mktemp("run")
    (folder / "text.txt").write_text("Some text to train on. " * 50)
    config = start_run(tiny_spec(folder, data={"train": str(folder / "text.txt")}))
    output = Output(config.output)
    for step in (1, 2):
        save(output, snapshot(config.model.architecture, Layout(tp=2), step), CheckpointId(step, 1))
    return output


@pytest.fixture
def run(saved_run, tmp_path):
    return Output(shutil.copytree(saved_run.root, tmp_path / "moved"))


@pytest.fixture
def everstep(monkeypatch, capsys):
    def call(*arguments):
        monkeypatch.setattr(sys, "argv", ["everstep", *map(str, arguments)])
        monkeypatch.setattr(sys, "excepthook", sys.excepthook)  # Typer replaces it
        with pytest.raises(SystemExit) as ended:
            main()
        return ended.value.code, *capsys.readouterr()

    return call


def newest_file(run, name):
    (path,) = run.checkpoints.glob(f"step-*2/*-{name}*")
    return path


def assert_exported(folder, step, dtype=torch.float32):
    tensors = {name: tensor for path in folder.glob("*.safetensors") for name, tensor in load_file(path).items()}
    assert len(tensors) == len(list(architecture().parameters()))
    for held in weights_of(architecture(), Layout(), 0):
        assert torch.equal(tensors[held.piece.name], torch.from_numpy(true_values(held.piece, step)).to(dtype))


def test_sound_checkpoints_are_listed_and_verified(run, everstep):
    status, out, _ = everstep("checkpoint", "list", run.root, "--json")
    assert (status, [(item["step"], item["damage"]) for item in json.loads(out)["items"]]) == (0, [(1, []), (2, [])])
    status, out, err = everstep("checkpoint", "verify", run.root)
    assert (status, out.count("verified"), err) == (0, 2, "")


DAMAGE = {
    "flipped": lambda path: path.write_bytes(flipped(path.read_bytes(), path.stat().st_size - 2)),
    "cut": lambda path: path.write_bytes(path.read_bytes()[:-1]),
    "emptied": lambda path: path.write_bytes(b""),
    "grown": lambda path: path.write_bytes(path.read_bytes() + b" "),
    "unreadable": lambda path: (path.unlink(), path.mkdir()),
    "removed": Path.unlink,
}


@pytest.mark.parametrize("how", DAMAGE)
@pytest.mark.parametrize("name", ["manifest", "index00001", "shard00001"])
def test_verify_names_the_damaged_file(run, everstep, name, how):
    path = newest_file(run, name)
    DAMAGE[how](path)
    status, _, err = everstep("checkpoint", "verify", run.root)
    # Without its manifest, a checkpoint looks like a save that is under way.
    assert status == (0 if (name, how) == ("manifest", "removed") else 1)
    assert str(path) in err


def test_damage_to_one_step_is_listed_stops_its_export_and_spares_the_others(run, everstep, tmp_path):
    path = newest_file(run, "shard00001")
    DAMAGE["cut"](path)
    assert "damaged" in everstep("checkpoint", "list", run.root)[1].splitlines()[-1]
    assert everstep("checkpoint", "verify", run.root, "--step", 1)[0] == 0
    status, _, err = everstep("export", run.root, tmp_path / "model")
    assert (status, str(path) in err) == (1, True)
    assert list(tmp_path.iterdir()) == [run.root]


@pytest.mark.parametrize(("options", "step"), [((), 2), (("--step", 1), 1)])
def test_export_writes_the_weights_of_the_chosen_step(run, everstep, tmp_path, options, step):
    assert everstep("export", run.root, tmp_path / "model", *options)[0] == 0
    assert_exported(tmp_path / "model", step)


def test_large_bf16_export_is_split_into_indexed_files(run, tmp_path, monkeypatch):
    monkeypatch.setattr(export, "MAX_FILE_VALUES", 20_000)
    config, folder = require_record(run).config, tmp_path / "model"
    config = dataclasses.replace(config, train=dataclasses.replace(config.train, precision=Precision.BF16))
    export.export_model(config, CheckpointId(2, 1), folder)
    assert_exported(folder, 2, torch.bfloat16)
    weight_map = json.loads((folder / "model.safetensors.index.json").read_text())["weight_map"]
    assert weight_map == {name: path.name for path in folder.glob("model-*") for name in load_file(path)}
    assert json.loads((folder / "config.json").read_text())["dtype"] == "bfloat16"


@pytest.mark.parametrize(
    ("command", "message"),
    [
        ("export {run} {run}/model --step 7", "Use one of 1, 2"),
        ("export {run} {run}/tokenizer", "is not empty"),
        ("checkpoint verify {run} --step 7", "Use one of 1, 2"),
        ("checkpoint list {run}/tokenizer", "holds no run"),
    ],
)
def test_bad_arguments_exit_2_with_the_fix(run, everstep, command, message):
    status, _, err = everstep(*(word.format(run=run.root) for word in command.split()))
    assert (status, message in err) == (2, True)
