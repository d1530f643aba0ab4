"""The rendered chart's own commands, arguments, environment, probes and hooks, as processes in namespaces."""

import contextlib
import shutil
import time
from concurrent.futures import ThreadPoolExecutor

import psutil
import pytest

from tests.support import kuberay
from tests.support.pod_cluster import pod_cluster
from tests.support.pod_image import build_image
from tests.support.postgres import Postgres
from tests.support.reference import assert_bit_for_bit, column
from tests.support.release import Release
from tests.support.specs import ROOT, tiny_document, wait_for
from tests.support.system import ENDLESS, Run

pytestmark = [pytest.mark.slow, pytest.mark.timeout(900)]
SECRET = "a-value-that-no-disk-may-hold"
WITHOUT_VOLUME = {"ray": {"headTimeoutSeconds": 10, "head": {"volume": {"enabled": False}}}}


@contextlib.contextmanager
def installed(tmp_path, **values):
    (tmp_path / "image").mkdir()
    image = build_image(tmp_path / "image")
    with pod_cluster(tmp_path, image) as cluster, contextlib.closing(Postgres()) as postgres:
        yield Release(cluster, postgres.new_database(), **values)


def submit(release, client):
    paced = shutil.copytree(ROOT / "tests/support/paced", release.shared / "paced")
    elastic = {"resources": {"devices": {"min": 1, "max": 2}}, "checkpoint": {"every_steps": 25}}
    client.set_secret("MY_KEY", SECRET)
    fields = {"train": ENDLESS, "env": {"PYTHONPATH": str(paced)}, "secrets": ["MY_KEY"]}
    document = tiny_document(release.shared, **fields, **elastic)
    return Run(document["output"], client, client.submit(document)["id"])


def wait_until_it_trains_on(run, *workers):
    def trains_there():
        addresses = {node["id"]: node["address"] for node in run.client.nodes()}
        return {addresses.get(worker["node_id"]) for worker in run.workers()} == {pod.address for pod in workers}

    wait_for(trains_there, f"the job to train on {', '.join(pod.name for pod in workers)}")
    run.advance()


def controllers(head):
    def is_controller(process):
        with contextlib.suppress(psutil.NoSuchProcess):
            return "".join(process.cmdline()[:1]).startswith("ray::") and "Controller" in process.cmdline()[0]

    return list(filter(is_controller, head.processes()))


def terms_led(services):
    return sum(service.log.read_text().count("This service leads") for service in services)


@pytest.mark.long
@pytest.mark.parametrize("head_loss", ["killed", "evicted", "killed with its state"])
def test_job_outlives_an_eviction_a_new_head_and_an_upgrade(warm_parent, tmp_path, monkeypatch, head_loss):
    monkeypatch.setenv("no_proxy", "*")
    with installed(tmp_path, **WITHOUT_VOLUME if head_loss == "killed with its state" else {}) as release:
        run = rehearse(release, head_loss)
    assert_bit_for_bit(run.steps(), run.replay(warm_parent))


def replace_head(release, run, head, workers, head_loss):
    """Gives the new head and the workers. A head that has kept its state takes the old ones over."""
    cluster, saved = release.cluster, run.wait_for_event("checkpoint")["step"]
    if head_loss == "evicted":
        with ThreadPoolExecutor() as pool:
            pool.submit(head.delete)
            run.wait_for_event("waiting")
            head.kill()  # as at the end of its grace period
    head.kill()
    generation, head = run.lines()[-1]["generation"], release.start_head()
    cluster.wait_until_ready(head)
    if head_loss == "killed with its state":
        # KubeRay replaces a worker only once it has ended.
        wait_for(lambda: None not in [pod.advance() for pod in workers], "the old head's workers to end")
        for ended in workers:
            ended.kill()
        workers = [release.start_worker(ended.machine) for ended in workers]
    cluster.wait_until_ready(*workers)
    resumed = wait_for(lambda: [line for line in run.lines() if line["generation"] > generation], "a further step")
    wait_until_it_trains_on(run, *workers)
    assert resumed[0]["step"] > saved
    if head_loss != "killed with its state":
        assert column(run.lines(), "step") == list(range(1, len(run.lines()) + 1))
        state = b"".join(file.read_bytes() for file in cluster.claims["everstep-head"].rglob("*") if file.is_file())
        assert (run.id.encode() in state, SECRET.encode() in state) == (True, False)
    if head_loss == "killed":
        assert run.events("recovered")[-1]["source"] == "memory"
    return head, workers


def rehearse(release, head_loss):
    cluster, began = release.cluster, time.monotonic()

    def reached(stage):
        print(f"{time.monotonic() - began:4.0f} s: {stage}")

    release.upgrade()
    services, head = release.start_services(), release.start_head()
    cluster.wait_until_ready(head)
    first, second = release.start_worker("machine-a"), release.start_worker("machine-b")
    cluster.wait_until_ready(first, second, *services)
    client = release.client(services[0])
    wait_for(lambda: len(client.nodes()) == 2, "the service to see both workers")
    machines = {node["address"]: node["labels"]["everstep.io/machine"] for node in client.nodes()}
    assert machines == {first.address: "machine-a", second.address: "machine-b"}
    reached("every pod passes its probes")

    run = submit(release, client)
    wait_until_it_trains_on(run, first, second)
    reached("the job trains across the workers")

    first.delete()
    wait_until_it_trains_on(run, second)
    assert column(run.events("fault"), "cause") == ["preempted"]
    assert column(run.events("recovered"), "steps_lost") == [0]
    reached("a worker is evicted")

    third = release.start_worker("machine-c")
    cluster.wait_until_ready(third)
    wait_until_it_trains_on(run, second, third)
    assert column(run.lines(), "step") == list(range(1, len(run.lines()) + 1))
    reached("the job grows onto a new worker")

    head, workers = replace_head(release, run, head, [second, third], head_loss)
    cluster.wait_until_ready(*services)
    reached("the head is replaced")

    (controller,), generation, ray_cluster = controllers(head), run.job()["generation"], release.ray_cluster
    release.upgrade(service={"imageTag": "next"})
    assert release.ray_cluster == ray_cluster, "KubeRay would replace its pods"
    upgraded = release.start_services()
    cluster.wait_until_ready(*upgraded)
    with ThreadPoolExecutor() as pool:
        list(pool.map(lambda old: old.delete(), services))
    wait_for(lambda: terms_led(upgraded), "a new service to lead")
    run.client, step = release.client(upgraded[0]), run.lines()[-1]["step"]
    wait_for(lambda: run.job()["step"] > step, "the new service to follow the job")
    assert (controllers(head), run.job()["generation"]) == ([controller], generation)
    reached("the service is upgraded")

    run.suspend()
    cluster.wait_until_ready(head, *workers, *upgraded)
    return run


@pytest.mark.long
def test_autoscalers_sidecar_starts_as_a_user_that_the_image_does_not_know(tmp_path):
    with installed(tmp_path, userId=4321) as release:
        release.upgrade()
        head = release.start_head()
        release.cluster.wait_until_ready(head)
        sidecar = kuberay.autoscaler_container(release.ray_cluster)
        head._start(sidecar, [*sidecar["command"], *sidecar["args"]]).wait(120)
        # It passes the head's check of its token, opens its log, and gets as far as Kubernetes, which is not here.
        assert list(head.folder.glob("tmp/ray/session_2*/logs/monitor.log"))
        assert "load_k8s_secrets" in head.log.read_text() or "kubernetes.default" in head.log.read_text()
