"""What Ray's own autoscaler makes of the request."""

import pytest
from ray.autoscaler.v2.instance_manager.config import NodeTypeConfig
from ray.autoscaler.v2.scheduler import ResourceDemandScheduler, SchedulingRequest
from ray.autoscaler.v2.utils import ResourceRequestUtil
from ray.core.generated.autoscaler_pb2 import ClusterResourceConstraint
from ray.core.generated.common_pb2 import LabelSelectorOperator

from everstep.service.domain.settings import WorkerGroup
from everstep.service.planner.demand import Demand
from everstep.service.planner.hardware import Node
from everstep.service.planner.search import plan
from everstep.service.scheduler.allocation import Claim
from everstep.service.scheduler.autoscaling import wanted_devices
from everstep.service.scheduler.claims import Shares
from everstep.workers.contract.config import Precision
from tests.support.specs import architecture

GROUPS = [WorkerGroup(devices=8, max_nodes=6), WorkerGroup(devices=4, max_nodes=4, labels={"team": "speech"})]


def devices_started(*demands, barred=0):
    claims = [Claim(str(number), demand, queued_at=number) for number, demand in enumerate(demands)]
    requests = [
        ResourceRequestUtil.make(
            {bundle.resource: bundle.count},
            label_selectors=[
                [(key, LabelSelectorOperator.LABEL_OPERATOR_IN, [value])] for key, value in bundle.labels.items()
            ],
        )
        for bundle in wanted_devices(claims, [], Shares(), True, GROUPS, barred)
    ]
    kinds = {
        str(number): NodeTypeConfig(
            str(number), 0, group.max_nodes, resources={"GPU": group.devices}, labels=group.labels
        )
        for number, group in enumerate(GROUPS)
    }
    constraint = ClusterResourceConstraint(resource_requests=ResourceRequestUtil.group_by_count(requests))
    request = SchedulingRequest(
        disable_launch_config_check=True,
        node_type_configs=kinds,
        max_num_nodes=99,
        cluster_resource_constraints=[constraint],
    )
    return sum(
        GROUPS[int(launch.instance_type)].devices * launch.count
        for launch in ResourceDemandScheduler().schedule(request).to_launch
    )


def demand(least, most=None, **fields):
    return Demand(architecture(), 32, 256, Precision.FP32, least, most or least, **fields)


@pytest.mark.parametrize(
    ("demands", "barred", "devices"),
    [
        ([demand(32)] * 3, 0, 64),
        ([demand(16, 128, tp=2)], 0, 64),
        ([demand(100), demand(16)], 0, 16),
        ([demand(16), demand(1, labels=(("team", "speach"),))], 0, 16),
        ([demand(8, 99, labels=(("team", "speech"),))], 0, 16),
        ([demand(8, 99), demand(8, labels=(("team", "speech"),))], 0, 64),
        ([demand(16)], 1, 20),
        ([], 8, 0),
    ],
)
def test_cluster_grows_as_far_as_it_can_whatever_is_asked(demands, barred, devices):
    assert devices_started(*demands, barred=barred) == devices


def test_job_with_no_number_asks_for_enough_to_hold_its_model():
    sizes = {"hidden_size": 8192, "intermediate_size": 28672, "num_hidden_layers": 80, "num_attention_heads": 64}
    large = Demand(architecture(**sizes, num_key_value_heads=8), 1024, 256, Precision.BF16)
    nodes = [
        Node(str(number), "", tuple(f"GPU-{number}-{n}" for n in range(8)), 8, 1 << 39, 80 << 30) for number in range(9)
    ]
    asked = len(wanted_devices([Claim("job", large)], nodes[:1], Shares()))
    assert 8 < asked <= plan(large, nodes[: -(-asked // 8)]).layout.devices
