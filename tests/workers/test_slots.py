"""The slot pool, and the transfer of slots between two pools."""

import contextlib
import random
import socket

import pytest
from hypothesis import given
from hypothesis import strategies as st

from everstep.workers.contract.layout import Layout
from everstep.workers.contract.snapshots import Retention, ShardId, SnapshotId
from everstep.workers.state.slots import SlotPool, map_shared
from everstep.workers.state.transfer import TransferClient, TransferServer

SIZE = 4096
CONTENT = random.Random(0).randbytes(3_000_001)


def shard(step, rank=0, generation=1, dp=4):
    return ShardId(SnapshotId(generation, step), Layout(dp=dp), rank)


def take(pool, wanted, content=bytes(SIZE), keep=()):
    """As a trainer takes a snapshot."""
    pool.retain(Retention(wanted.snapshot, tuple(kept.snapshot for kept in keep)))
    if slot := pool.acquire(wanted, len(content)):
        map_shared(slot.shared.path)[:] = content
        pool.seal(slot)
        pool.release(slot)
    return slot


@given(st.integers(1, 5), st.lists(st.tuples(st.booleans(), st.booleans(), st.booleans()), max_size=20))
def test_leased_and_retained_slots_keep_their_content_within_the_budget(slots, turns):
    pool, kept, leased = SlotPool(slots * SIZE), [], []
    for step, (keeps, leases, releases) in enumerate(turns, 1):
        busy = {*kept, *(held for held, _ in leased)}
        slot = take(pool, shard(step), bytes([step]) * SIZE, kept)
        assert (slot is not None) == (len(busy) < slots)
        assert pool.size_bytes <= pool.budget_bytes
        assert set(kept) <= {retained.shard for retained in pool.retained()}
        for held, holder in [*leased, *((retained.shard, retained) for retained in pool.retained())]:
            assert holder.shared.memory[:] == bytes([held.snapshot.step]) * SIZE
        if slot and keeps:
            kept = [*kept[-1:], shard(step)]
        if slot and leases:
            leased.append((shard(step), pool.lease(shard(step))))
        if leased and releases:
            pool.release(leased.pop(0)[1])


def test_slot_that_is_being_written_again_cannot_be_read():
    pool = SlotPool(SIZE)
    first = take(pool, shard(1))
    pool.retain(Retention(shard(2).snapshot))
    assert pool.acquire(shard(2), SIZE) is first
    assert (pool.lease(shard(1)), pool.lease(shard(2)), pool.retained()) == (None, None, [])


def test_late_retention_frees_nothing_and_only_force_exceeds_the_budget():
    pool = SlotPool(2 * SIZE)
    take(pool, shard(1))
    take(pool, shard(3), keep=[shard(1)])
    pool.retain(Retention(shard(2).snapshot))
    assert pool.acquire(shard(4), SIZE) is None
    assert pool.acquire(shard(4), SIZE, force=True)
    assert pool.size_bytes == 3 * SIZE


@pytest.mark.parametrize("later", [shard(2, rank=1, generation=2), shard(2, rank=1, generation=2, dp=2)])
def test_slots_of_ranks_that_have_left_the_node_make_room(later):
    pool = SlotPool(SIZE)
    take(pool, shard(1))
    assert take(pool, later)
    assert pool.size_bytes == SIZE


@pytest.mark.parametrize("other", [shard(2, rank=1, generation=2), shard(9, rank=1, generation=1, dp=2)])
def test_slot_that_a_running_trainer_has_mapped_is_never_dropped(other):
    pool = SlotPool(SIZE)
    mapped = take(pool, shard(1, generation=2))
    pool.retain(Retention(SnapshotId(2, 2)))
    assert pool.acquire(other, SIZE) is None
    assert take(pool, shard(2, generation=2)) is mapped


@pytest.fixture(scope="module")
def server():
    with TransferServer("127.0.0.1", "secret", SlotPool(0)) as server:
        yield server
        server.shutdown()


@pytest.fixture
def client(server):
    server.pool = SlotPool(len(CONTENT))
    with contextlib.closing(TransferClient(server.address, "secret")) as client:
        yield client


def store(client, step):
    client.store(take(SlotPool(len(CONTENT)), shard(step), CONTENT), Retention(shard(step).snapshot))


def test_stored_copy_is_sealed_and_can_be_fetched_in_parts(server, client):
    store(client, 1)
    assert [(slot.shard, slot.is_copy) for slot in server.pool.retained()] == [(shard(1), True)]
    for start, length in [(0, len(CONTENT)), (5, 0), (len(CONTENT) - 7, 7)]:
        assert client.fetch(shard(1), start, length).tobytes() == CONTENT[start : start + length]


def test_copies_that_are_no_longer_needed_are_overwritten(server, client):
    for step in range(1, 5):
        store(client, step)
    assert server.pool.size_bytes == len(CONTENT)


@pytest.mark.parametrize(("step", "start", "length"), [(2, 0, 1), (1, len(CONTENT), 1), (1, -1, 1)])
def test_fetch_of_what_is_not_there_is_refused_at_once_and_the_client_goes_on(client, step, start, length):
    store(client, 1)
    with pytest.raises(ConnectionError, match="refused"):
        client.fetch(shard(step), start, length)
    assert client.fetch(shard(1), 0, 4).tobytes() == CONTENT[:4]


@pytest.mark.parametrize("secret", ["wrong", "", "sécret"])
def test_wrong_secret_can_neither_fetch_nor_store(server, client, secret):
    store(client, 1)
    stranger = TransferClient(server.address, secret)
    for attempt in (lambda: stranger.fetch(shard(1), 0, 4), lambda: store(stranger, 2)):
        with pytest.raises(ConnectionError, match="refused"):
            attempt()
    assert [slot.shard for slot in server.pool.retained()] == [shard(1)]


@pytest.mark.parametrize("line", [b"\xff\n", b"[]\n", b"null\n", b'{"secret": 1}\n'])
def test_nonsense_only_costs_its_connection(server, line, capsys):
    with socket.create_connection((server.address.host, server.address.port), 10) as connection:
        connection.sendall(line)
        assert connection.recv(1) == b""
    assert capsys.readouterr().err == ""


def test_copy_that_is_cut_short_is_never_sealed(server, client, monkeypatch):
    def send_half(connection, file):
        connection.sendall(file.read(len(CONTENT) // 2))
        connection.shutdown(socket.SHUT_WR)

    monkeypatch.setattr(socket.socket, "sendfile", send_half)
    with pytest.raises(ConnectionError, match="not sealed"):
        store(client, 1)
    assert server.pool.lease(shard(1)) is None
