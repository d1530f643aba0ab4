"""A real Ray with GPUs that exist only as names: which ones it hands out, and that none is Everstep's too."""

import json
import os
import subprocess
import sys

import pytest

from everstep.service.cluster.embedded import EmbeddedRay
from everstep.service.planner.hardware import gpu_node
from everstep.workers.agent.gpus import Gpu
from tests.support.specs import ROOT

pytestmark = pytest.mark.slow

_SCRIPT = """
import json, sys, ray
from everstep.service.cluster.reservations import OtherWork, Reservations
from everstep.service.planner.hardware import gpu_node
from everstep.workers.agent.gpus import Gpu
from tests.support.specs import wait_for

@ray.remote(num_cpus=0, num_gpus=1)
class Other:
    def gpus(self):
        return ray.get_gpu_ids()

ray.init(sys.argv[1], logging_level="ERROR")
(found,) = wait_for(lambda: [node for node in ray.nodes() if node["Resources"].get("GPU")], "the node")
node = gpu_node(found["NodeID"], "", [Gpu(f"GPU-{index}", 1 << 34, True) for index in range(2)], 1 << 32)
def hold(*names):
    return Reservations(True).hold("job", frozenset((node.id, name) for name in names), {node.id: node})
def busy():
    return OtherWork().devices([node], Reservations(True))

other = Other.remote()
seen = {"other work gets": ray.get(other.gpus.remote())}
seen["busy beside it"] = len(wait_for(busy, "the other work to show"))
seen["held beside it"] = len(hold("GPU-0"))
ray.kill(other)
wait_for(lambda: hold("GPU-1"), "the node")
wait_for(lambda: not ray.available_resources().get("GPU"), "Ray to have no GPU left")
seen["busy with the job"] = len(busy())
waiting = Other.remote()
hold()
seen["after the job"] = ray.get(waiting.gpus.remote())
print(json.dumps(seen))
"""


def test_ray_hands_out_its_first_gpu_and_never_shares_a_node_with_a_job():
    node = gpu_node("", "127.0.0.1", [Gpu(f"GPU-{index}", 1 << 34, True) for index in range(2)], 1 << 32)
    cluster = EmbeddedRay.start([node], tied=True)
    try:
        cluster.wait_for_head()
        command = [sys.executable, "-c", _SCRIPT, cluster.address]
        printed = subprocess.check_output(command, env=os.environ | cluster.environment, cwd=ROOT, timeout=200)
    finally:
        cluster.stop()
    assert json.loads(printed.splitlines()[-1]) == {
        "other work gets": ["GPU-0"],
        "busy beside it": 2,
        "held beside it": 0,
        "busy with the job": 0,
        "after the job": ["GPU-0"],
    }
