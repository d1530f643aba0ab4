"""A release of the chart on a PodCluster, with the parts of Helm, the Deployment and KubeRay played by hand."""

from urllib.parse import urlsplit

from everstep.api.client import Client
from tests.support import kuberay
from tests.support.helm import example, render
from tests.support.pod_cluster import open_folder
from tests.support.specs import merged, wait_for


class Release:
    def __init__(self, cluster, database_url, **values):
        self.cluster = cluster
        # At the same path in the pods, so that the test can read and replay what they write.
        self.shared = cluster.claims["shared"] = open_folder(cluster.folder / "shared")
        host = cluster.expose(urlsplit(database_url).port)
        cluster.add_secret("database", url=database_url.replace("127.0.0.1", host))
        own = {
            "database": {"urlSecret": "database"},
            "storage": {"volume": {"existingClaim": "shared", "mountPath": str(self.shared)}},
            "workerDefaults": {"graceSeconds": 90},
        }
        self._values = merged(merged(example("cpu"), own), values)

    @property
    def ray_cluster(self):
        return self.cluster.objects["RayCluster", "everstep"]

    def upgrade(self, **changes):
        """Or install. It runs the hook and stores the objects, and starts no other pod."""
        objects = render(merged(self._values, changes))
        kept = {key: found for key, found in self.cluster.objects.items() if key[0] == "Secret"}
        self.cluster.objects = objects | kept
        migration = self.cluster.start("migration", objects["Job", "everstep-migration"]["spec"]["template"])
        wait_for(lambda: migration.advance() is not None, "the migration")
        assert migration.advance() == 0
        migration.kill()

    def start_services(self):
        deployment = self.cluster.objects["Deployment", "everstep"]["spec"]
        return [self.cluster.start("service", deployment["template"]) for _ in range(deployment["replicas"])]

    def start_head(self):
        host = kuberay.head_host(self.ray_cluster)
        return self.cluster.start("head", kuberay.head_pod(self.ray_cluster), hosts=[host, host.partition(".")[0]])

    def start_worker(self, machine):
        (group,) = self.ray_cluster["spec"]["workerGroupSpecs"]
        return self.cluster.start("worker", kuberay.worker_pod(self.ray_cluster, group), machine)

    def client(self, service):
        return Client(f"http://{service.address}:8470", self.cluster.secret("everstep-keys")["admin-token"])
