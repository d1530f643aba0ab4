"""The chart, on a real API server that holds KubeRay's definition."""

import json
import subprocess
import sys

import pytest
import yaml

from tests.support import kuberay
from tests.support.helm import CHART, EXAMPLES, example, helm, render
from tests.support.kubernetes import api_server
from tests.support.specs import SHARED, needs_shared

pytestmark = [pytest.mark.slow, needs_shared]


def untyped_definition(kind):
    """The Prometheus operator's own are not at hand, so only these objects' metadata is checked."""
    schema = {"openAPIV3Schema": {"type": "object", "x-kubernetes-preserve-unknown-fields": True}}
    plural, group = f"{kind.lower()}s", "monitoring.coreos.com"
    spec = {"group": group, "scope": "Namespaced", "names": {"kind": kind, "plural": plural}}
    spec["versions"] = [{"name": "v1", "served": True, "storage": True, "schema": schema}]
    head = {"apiVersion": "apiextensions.k8s.io/v1", "kind": "CustomResourceDefinition"}
    return head | {"metadata": {"name": f"{plural}.{group}"}, "spec": spec}


@pytest.fixture(scope="module")
def cluster(tmp_path_factory):
    with api_server(tmp_path_factory.mktemp("kubernetes")) as cluster:
        cluster.define(yaml.load((SHARED / "data/kuberay/ray.io_rayclusters.yaml").read_text(), yaml.CSafeLoader))
        for kind in ("ServiceMonitor", "PrometheusRule"):
            cluster.define(untyped_definition(kind))
        yield cluster


def make_namespace(cluster, name):
    labels = {f"pod-security.kubernetes.io/{mode}": "restricted" for mode in ("enforce", "warn")}
    cluster.create({"apiVersion": "v1", "kind": "Namespace", "metadata": {"name": name, "labels": labels}})
    # No controller runs here, which would make it.
    cluster.create({"apiVersion": "v1", "kind": "ServiceAccount", "metadata": {"name": "default", "namespace": name}})
    return name


@pytest.mark.parametrize("name", ["default-values", *(path.stem for path in EXAMPLES)])
def test_every_object_and_rays_pods_pass_strict_validation_and_restricted_security(cluster, name):
    objects = render({} if name == "default-values" else example(name), namespace=make_namespace(cluster, name))
    for document in objects.values():
        cluster.create(document)
    ray = objects["RayCluster", "everstep"]
    pods = [kuberay.head_pod(ray), *(kuberay.worker_pod(ray, group) for group in ray["spec"]["workerGroupSpecs"])]
    if ray["spec"]["enableInTreeAutoscaling"]:
        pods[0]["spec"]["containers"].append(kuberay.autoscaler_container(ray))
    for pod in pods:
        pod["metadata"] |= {"generateName": "ray-", "namespace": name}
        cluster.create({"apiVersion": "v1", "kind": "Pod", **pod})

    ray["spec"]["headGroupSpec"]["template"]["spec"]["containers"][0]["livenesProbe"] = {}
    assert "unknown field" in cluster.post(ray).text


def test_upgrade_keeps_the_keys_and_the_size_that_the_autoscaler_chose(cluster):
    namespace = make_namespace(cluster, "upgraded")
    install = ["upgrade", "--install", "everstep", CHART, "-n", namespace, "--kubeconfig", cluster.config]
    install += ["--disable-openapi-validation"]  # slow, and done above
    ray = f"/apis/ray.io/v1/namespaces/{namespace}/rayclusters/everstep"
    secret = f"/api/v1/namespaces/{namespace}/secrets/everstep-keys"
    helm(*install)
    keys = cluster.http.get(secret).json()["data"]
    scaling = [{"op": "replace", "path": "/spec/workerGroupSpecs/0/replicas", "value": 5}]
    cluster.http.patch(ray, json=scaling, headers={"Content-Type": "application/json-patch+json"}).raise_for_status()

    helm(*install, "--force-conflicts", values={"image": {"tag": "next"}})
    (group,) = cluster.http.get(ray).json()["spec"]["workerGroupSpecs"]
    assert (group["replicas"], group["template"]["spec"]["containers"][0]["image"]) == (5, "everstep:next-cuda")
    assert cluster.http.get(secret).json()["data"] == keys
    assert len(set(keys.values())) == 3


def test_only_a_workers_account_reads_the_labels_of_its_machine(cluster, tmp_path):
    namespace, machine = make_namespace(cluster, "labelled"), f"{'long-' * 14}name"
    objects = render({}, namespace=namespace)
    for (kind, _), document in objects.items():
        if kind in ("ServiceAccount", "ClusterRole", "ClusterRoleBinding"):
            cluster.create(document)
    labels = {"topology.kubernetes.io/zone": "a", "everstep.io/rack": "7"}
    cluster.create({"apiVersion": "v1", "kind": "Node", "metadata": {"name": machine, "labels": labels | {"x": "y"}}})
    pod = objects["RayCluster", "everstep"]["spec"]["workerGroupSpecs"][0]["template"]["spec"]
    (tmp_path / "ca.crt").write_text(cluster.certificate.read_text())

    def init_container(account):
        answer = cluster.http.post(f"/api/v1/namespaces/{namespace}/serviceaccounts/{account}/token", json={"spec": {}})
        (tmp_path / "token").write_text(answer.json()["status"]["token"])
        environment = {"NODE_NAME": machine, "ACCOUNT_FOLDER": str(tmp_path)}
        environment |= {"KUBERNETES_SERVICE_HOST": "127.0.0.1", "KUBERNETES_SERVICE_PORT": str(cluster.port)}
        command = [sys.executable, CHART / "files/node_labels.py", tmp_path / "out", *pod["initContainers"][0]["args"]]
        return subprocess.run(command, env=environment, capture_output=True, text=True)

    assert "cannot be read (HTTP Error 403" in init_container("everstep-service").stderr
    assert init_container(pod["serviceAccountName"]).stderr == ""
    written = json.loads((tmp_path / "out").read_text())
    shortened = written.pop("everstep.io/machine")
    assert (written, len(shortened), shortened[:50]) == (labels, 63, machine[:50])
