"""What the chart renders, and what it refuses."""

import functools
import re
import tomllib
from concurrent.futures import ThreadPoolExecutor
from importlib.metadata import version

import pytest
import typer
import yaml

from everstep.api.cli.main import app
from everstep.service.domain.settings import parse_groups
from tests.support.helm import CHART, EXAMPLES, HelmError, example, helm, render
from tests.support.specs import ROOT, merged

DEFAULTS = yaml.safe_load((CHART / "values.yaml").read_text())
# For the values whose type does not suggest another.
OTHERS = {
    "pullPolicy": "Never",
    "type": "NodePort",
    "replicas": 0,
    "headTimeoutSeconds": 77,
    "interval": "5s",
    "url": "s3://other",
    "endpoint": "http://other",
    "mountPath": "/other",
    "nodeCidrs": ["10.7.0.0/16"],
    "rdmaResources": {"rdma/other": 1},
    "resources": {"limits": {"memory": "7Gi"}},
    **dict.fromkeys(["size", "memory", "sharedMemory"], "77Gi"),
    **{name: ["/other"] for name in ("roots", "readRoots")},
    **{name: ["other"] for name in ("pullSecrets", "nodeLabels")},
}


@functools.cache
def production():
    return render(example("production"))


def pods_of(objects):
    ray = objects["RayCluster", "everstep"]["spec"]
    pods = {group["groupName"]: group["template"] for group in ray["workerGroupSpecs"]}
    service = objects["Deployment", "everstep"]["spec"]["template"]
    return pods | {"head": ray["headGroupSpec"]["template"], "service": service}


def leaves(values, path=()):
    for key, value in values.items():
        if value and isinstance(value, dict) and key != "resources":
            yield from leaves(value, (*path, key))
        else:
            yield (*path, key), value


def other_than(key, value):
    if key in OTHERS or isinstance(value, bool):
        return OTHERS.get(key, not value)
    return value + 1 if isinstance(value, int) else {str: "other", dict: {"a": "b"}, list: [{"a": "b"}]}[type(value)]


@pytest.mark.parametrize("values", [CHART / "values.yaml", *EXAMPLES], ids=lambda path: path.stem)
def test_lint_finds_no_fault(values):
    assert "0 chart(s) failed" in helm("lint", "--strict", CHART, "--values", values)


@pytest.mark.slow
def test_every_value_has_an_effect():
    everything = {
        "existingSecret": "keys",
        "storage": {"s3": {"url": "s3://bucket"}},
        "ingress": {"enabled": True, "host": "host"},
        "monitoring": {"serviceMonitor": {"enabled": True, "tokenSecret": "token"}},
        "networkPolicy": {"nodeCidrs": ["10.0.0.0/16"]},
        "workerGroups": {"plain": {}},
    }
    on_sqlite, on_postgres = everything, merged(everything, {"database": {"urlSecret": "database"}})
    before = render(on_sqlite), render(on_postgres)

    def is_idle(leaf):
        path, value = leaf
        change = functools.reduce(lambda inner, key: {key: inner}, reversed(path), other_than(path[-1], value))
        needs_postgres = path[-1] == "urlKey"
        return render(merged(on_postgres if needs_postgres else on_sqlite, change)) == before[needs_postgres]

    found = [leaf for leaf in leaves(merged(DEFAULTS, everything)) if leaf[0] != ("workerGroups", "plain")]
    with ThreadPoolExecutor(2) as pool:
        assert [path for (path, _), idle in zip(found, pool.map(is_idle, found), strict=True) if idle] == []


@pytest.mark.parametrize(
    ("values", "complaint"),
    [
        ({"servce": {}}, "servce"),
        ({"workerGroups": {"gpu": {"gpu": 4}}}, "'gpu' not allowed"),
        ({"workerGroups": {"gpu": {"memory": "lots"}}}, "workerGroups/gpu/memory"),
        ({"workerGroups": {"Big_Ones": {}}}, "Big_Ones"),
        ({"workerGroups": {"gpu": None}}, "no job could train"),
        ({"workerGroups": {"gpu": {"minReplicas": 9}}}, "over its maxReplicas, 8"),
        ({"workerGroups": {"gpu": {"memory": "8192Mi"}}}, "must be less than its memory"),
        ({"workerGroups": {"gpu": {"gpus": 0, "accelerator": "H100"}}}, "but no gpus"),
        ({"workerDefaults": {"graceSeconds": 5}}, "graceSeconds"),
        ({"image": {"repository": ""}}, "no image is published"),
        ({"ray": {"clusterLabels": {"kueue.x-k8s.io/queue-name": "a"}}}, "Kueue refuses"),
        ({"workerDefaults": {"hostNetwork": True}}, "Set networkPolicy.nodeCidrs"),
        ({"workerDefaults": {"hostNetwork": True, "onePerMachine": False}}, "the same ports"),
        ({"workerDefaults": {"extraResources": {"cpu": 3}}}, "cpus, memory or gpus"),
        ({"userId": 0}, "userId"),
        ({"service": {"replicas": 2}}, "Set database.urlSecret"),
        ({"storage": {"volume": {"enabled": False}}}, "no storage to share"),
        ({"storage": {"roots": ["/two words"]}}, "storage/roots"),
        ({"ingress": {"enabled": True}}, "needs ingress.host"),
        ({"monitoring": {"serviceMonitor": {"enabled": True}}}, "tokenSecret"),
    ],
)
def test_bad_values_are_named(values, complaint):
    with pytest.raises(HelmError, match=re.escape(complaint)):
        render(values)


def test_chart_names_the_versions_that_the_image_holds():
    chart = yaml.safe_load((CHART / "Chart.yaml").read_text())
    assert chart["appVersion"] == tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["version"]
    assert production()["RayCluster", "everstep"]["spec"]["rayVersion"] == version("ray")


def test_rays_autoscaler_knows_each_groups_devices_and_labels_and_none_on_the_head():
    from ray.autoscaler._private.kuberay.autoscaling_config import _derive_autoscaling_config_from_ray_cr

    kinds = _derive_autoscaling_config_from_ray_cr(production()["RayCluster", "everstep"])["available_node_types"]
    assert kinds["headgroup"]["resources"] == {"CPU": 0, "GPU": 0, "memory": 8 << 30}
    assert kinds["spot"]["resources"] == {"CPU": 96, "GPU": 8, "memory": 1500 << 30}
    assert kinds["spot"]["labels"] == {"ray.io/accelerator-type": "H100", "ray.io/market-type": "spot"}
    assert (kinds["gpu"]["min_workers"], kinds["gpu"]["max_workers"]) == (2, 16)


def test_gpu_worker_has_a_machine_to_itself_with_what_nccl_needs_and_time_to_leave():
    pod = pods_of(production())["spot"]
    (container,) = pod["spec"]["containers"]
    assert container["image"].endswith("-cuda")
    assert container["resources"]["limits"] == {"memory": "1500Gi", "nvidia.com/gpu": 8, "rdma/ib": 1}
    environment = {entry["name"]: entry.get("value") for entry in container["env"]}
    assert (environment["NCCL_SOCKET_IFNAME"], environment["NCCL_IB_HCA"]) == ("eth0", "mlx5")
    assert {"name": "shm", "mountPath": "/dev/shm"} in container["volumeMounts"]
    assert {"name": "shm", "emptyDir": {"medium": "Memory", "sizeLimit": "32Gi"}} in pod["spec"]["volumes"]
    (apart,) = pod["spec"]["affinity"]["podAntiAffinity"]["requiredDuringSchedulingIgnoredDuringExecution"]
    assert selected(apart["labelSelector"]) == {"gpu", "spot"}
    assert container["lifecycle"]["preStop"]["exec"]["command"][-1] == "--timeout=100"
    assert pod["spec"]["terminationGracePeriodSeconds"] == 110


def test_workers_tolerate_the_usual_taints_of_their_kind_of_machine():
    keys = {role: [one["key"] for one in pod["spec"]["tolerations"]] for role, pod in pods_of(production()).items()}
    assert (keys["head"], keys["gpu"]) == ([], ["nvidia.com/gpu", "sku"])
    assert keys["spot"] == [*keys["gpu"], "kubernetes.azure.com/scalesetpriority", "cloud.google.com/gke-spot"]
    assert pods_of(render(example("cpu")))["cpu"]["spec"]["tolerations"] == []


def test_a_shared_clusters_settings_add_to_the_charts_own():
    apart = {"requiredDuringSchedulingIgnoredDuringExecution": [{"topologyKey": "rack"}]}
    group = {"hostNetwork": True, "priorityClassName": "high", "affinity": {"podAntiAffinity": apart}}
    group["podLabels"] = {"app.kubernetes.io/component": "mine"}
    changes = {"workerGroups": {"gpu": group}, "networkPolicy": {"nodeCidrs": ["10.0.0.0/16"]}}
    objects = render(merged(example("shared"), changes))
    pod = pods_of(objects)["gpu"]
    spec, labels = pod["spec"], pod["metadata"]["labels"]
    assert objects["RayCluster", "everstep"]["metadata"]["labels"]["kueue.x-k8s.io/queue-name"] == "training"
    assert (labels["team"], labels["app.kubernetes.io/component"]) == ("research", "worker")
    assert (spec["priorityClassName"], spec["schedulerName"]) == ("high", "default-scheduler")
    assert (spec["hostNetwork"], spec["dnsPolicy"]) == (True, "ClusterFirstWithHostNet")
    (terms,) = spec["affinity"]["podAntiAffinity"].values()
    assert [term["topologyKey"] for term in terms] == ["rack", "kubernetes.io/hostname"]
    assert "nodeAffinity" in spec["affinity"]
    assert [side["ephemeral-storage"] for side in spec["containers"][0]["resources"].values()] == ["500Gi"] * 2
    (rule,) = objects["NetworkPolicy", "everstep-own-pods"]["spec"]["ingress"]
    assert rule["from"][-1] == {"ipBlock": {"cidr": "10.0.0.0/16"}}


def selected(selector):
    wanted = selector["matchLabels"].items()
    return {role for role, pod in pods_of(production()).items() if wanted <= pod["metadata"]["labels"].items()}


def test_strangers_reach_only_the_api():
    own, api = (production()["NetworkPolicy", f"everstep-{name}"]["spec"] for name in ("own-pods", "api"))
    ((peer,),) = (rule["from"] for rule in own["ingress"])
    assert list(peer) == ["podSelector"]
    assert selected(own["podSelector"]) == selected(peer["podSelector"]) == {"service", "head", "gpu", "spot"}
    assert selected(api["podSelector"]) == {"service"}
    assert [rule["ports"] for rule in api["ingress"]] == [[{"port": 8470}]]


def test_rays_pods_have_its_token_and_no_key_of_the_service():
    for role, pod in pods_of(production()).items():
        environment = {entry["name"]: entry for entry in pod["spec"]["containers"][0]["env"]}
        assert environment["RAY_AUTH_MODE"]["value"] == "token"
        assert environment["RAY_AUTH_TOKEN"]["valueFrom"]["secretKeyRef"]["name"] == "everstep-keys"
        assert ({name for name in environment if "EVERSTEP" in name} == {"EVERSTEP_CACHE"}) == (role != "service")


def test_service_waits_for_gpus_only_where_a_group_has_them():
    clusters = production(), render(example("cpu"))
    assert ["--gpus-only" in pods_of(objects)["service"]["spec"]["containers"][0]["args"] for objects in clusters] == [
        True,
        False,
    ]


def test_service_is_told_of_the_groups_that_the_autoscaler_has():
    environment = {
        entry["name"]: entry.get("value") for entry in pods_of(production())["service"]["spec"]["containers"][0]["env"]
    }
    groups = production()["RayCluster", "everstep"]["spec"]["workerGroupSpecs"]
    told = [
        (group.devices, group.max_nodes, group.labels) for group in parse_groups(environment["EVERSTEP_WORKER_GROUPS"])
    ]
    assert told == [(8, group["maxReplicas"], group["labels"]) for group in groups]


def test_helm_test_runs_the_doctors_training_from_a_pod_that_may_reach_the_cluster():
    assert ("Pod", "everstep-test") not in production()  # which has no volume
    objects = render(example("production") | {"storage": {"volume": {"enabled": True}}})
    pod = objects["Pod", "everstep-test"]
    (container,) = pod["spec"]["containers"]
    assert pod["metadata"]["annotations"]["helm.sh/hook"] == "test"
    policy = objects["NetworkPolicy", "everstep-own-pods"]["spec"]["podSelector"]["matchLabels"]
    assert policy.items() <= pod["metadata"]["labels"].items()
    given = typer.main.get_command(app).commands[container["command"][1]].make_context("", container["args"]).params
    assert (given["train"], given["join_as_node"]) == (True, True)
    assert {"name": "shared", "mountPath": given["output"]} in container["volumeMounts"]
