"""The pods that KubeRay 1.6 makes of a RayCluster, as far as the chart's options go."""

import copy

SHELL = ["/bin/bash", "-c", "--"]
_TAKE_A_BOOLEAN = ("log-color", "include-dashboard", "include-log-monitor")
_BYTES = {"Mi": 1 << 20, "Gi": 1 << 30, "Ti": 1 << 40}


def head_host(cluster):
    return f"{cluster['metadata']['name']}-head-svc.{cluster['metadata']['namespace']}.svc.cluster.local"


def head_pod(cluster):
    parameters, environment = {"dashboard-host": "0.0.0.0"}, {"RAY_ADDRESS": "127.0.0.1:6379"}
    if cluster["spec"]["enableInTreeAutoscaling"]:
        parameters["no-monitor"] = "true"
        environment["RAY_enable_autoscaler_v2"] = str(cluster["spec"]["autoscalerOptions"]["version"] == "v2").lower()
    group = cluster["spec"]["headGroupSpec"] | {"groupName": "headgroup"}
    return _pod(cluster, group, parameters | {"head": "true"}, environment)


def autoscaler_container(cluster):
    """The head's sidecar, which `head_pod` leaves out."""
    name, namespace, options = cluster["metadata"]["name"], cluster["metadata"]["namespace"], cluster["spec"]
    token = {"secretKeyRef": {"name": options["authOptions"]["secretName"], "key": "auth_token"}}
    environment = [{"name": "RAY_AUTH_MODE", "value": "token"}, {"name": "RAY_AUTH_TOKEN", "valueFrom": token}]
    return {
        "name": "autoscaler",
        "image": options["headGroupSpec"]["template"]["spec"]["containers"][0]["image"],
        "command": SHELL,
        "args": [f"ray kuberay-autoscaler --cluster-name {name} --cluster-namespace {namespace}"],
        "env": environment + options["autoscalerOptions"]["env"],
        **{key: options["autoscalerOptions"][key] for key in ("securityContext", "volumeMounts")},
    }


def worker_pod(cluster, group):
    address = f"{head_host(cluster)}:6379"
    pod = _pod(cluster, group, {"address": address}, {"RAY_ADDRESS": address, "FQ_RAY_IP": head_host(cluster)})
    own = group["template"]["spec"]["containers"][0]
    waiting = {key: own[key] for key in ("image", "securityContext", "env", "volumeMounts")}
    waiting |= {"name": "wait-gcs-ready", "command": SHELL}
    waiting["args"] = [f"until ray health-check --address {address}; do sleep 5; done"]
    pod["spec"].setdefault("initContainers", []).append(waiting)
    return pod


def _pod(cluster, group, parameters, environment):
    pod = copy.deepcopy(group["template"])
    container = pod["spec"]["containers"][0]
    assert not {"command", "args"} & container.keys()
    assert {"livenessProbe", "readinessProbe"} <= container.keys(), "KubeRay's own would need ray[default]"
    assert "labels" not in group["rayStartParams"], "KubeRay refuses it"

    memory = container["resources"]["limits"]["memory"]
    parameters |= {"memory": str(int(memory[:-2]) * _BYTES[memory[-2:]]), "block": "true"}
    parameters |= {"metrics-export-port": "8080", "dashboard-agent-listen-port": "52365"} | group["rayStartParams"]
    if labels := group.get("labels"):
        parameters["labels"] = ",".join(f"{key}={value}" for key, value in sorted(labels.items()))
    flags = " ".join(_flag(name, value) for name, value in sorted(parameters.items()))
    container |= {"command": SHELL, "args": [f"ulimit -n 65536; ray start {flags}"]}

    name = cluster["metadata"]["name"]
    pod["metadata"]["labels"] |= group.get("labels", {}) | {"ray.io/cluster": name, "ray.io/group": group["groupName"]}
    environment |= {"RAY_CLUSTER_NAME": name, "RAY_NODE_TYPE_NAME": group["groupName"], "RAY_PORT": "6379"}
    environment["RAY_USAGE_STATS_KUBERAY_IN_USE"] = "1"
    container["env"] += [{"name": variable, "value": value} for variable, value in environment.items()]
    container["env"] += [{"name": "RAY_CLOUD_INSTANCE_ID", "valueFrom": {"fieldRef": {"fieldPath": "metadata.name"}}}]
    return pod


def _flag(name, value):
    if value in ("true", "false") and name not in _TAKE_A_BOOLEAN:
        return f"--{name}" if value == "true" else ""
    return f"--{name}={value}"
