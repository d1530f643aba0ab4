"""Webhooks, to a real server."""

import hashlib
import hmac

import pytest

from everstep.service.domain.events import service_event
from everstep.service.domain.settings import Settings
from everstep.service.reporting.webhooks import sending_webhooks
from tests.support.specs import tiny_spec, wait_for
from tests.support.webhooks import receiving


@pytest.fixture
def receiver():
    with receiving("/a", "/b") as server:
        server.down.add("/b")
        yield server


@pytest.fixture
def settings(receiver):
    return Settings(webhooks=receiver.urls)


def test_faults_and_ends_arrive_signed_and_in_order_though_another_address_is_down(jobs, move, receiver, tmp_path):
    job_id, deliveries = jobs.submit(tiny_spec(tmp_path)).id, jobs.store.deliveries
    for kind in ("started", "fault", "recovered", "succeeded"):
        move(job_id, "running", service_event(kind, 1, "Words."))
    with sending_webhooks(deliveries, "key", poll_seconds=0.01):
        wait_for(lambda: receiver.posts["/a"][1:] and receiver.posts["/b"][1:], "the posts")
        receiver.down.clear()
        wait_for(lambda: not any(map(deliveries.oldest, deliveries.addresses)), "all to be delivered")
    messages, repeated = ([message for message, _, _ in receiver.posts[path]] for path in ("/a", "/b"))
    assert [message["text"] for message in messages] == [
        f"tiny ({job_id}), {kind}: Words." for kind in ("fault", "succeeded")
    ]
    assert repeated == [messages[0]] * (len(repeated) - 1) + [messages[1]]
    for _, body, signature in receiver.posts["/a"]:
        assert signature == f"sha256={hmac.new(b'key', body, hashlib.sha256).hexdigest()}"
