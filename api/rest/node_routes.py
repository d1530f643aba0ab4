"""/v1/nodes"""

from fastapi import APIRouter

from everstep.api import answers
from everstep.api.rest.callers import Caller
from everstep.api.rest.requests import Cursor, Limit
from everstep.api.rest.views import Listing, listing_of_all, node_answer
from everstep.service.domain.users import Role
from everstep.service.operations.nodes import NodeControls
from everstep.service.scheduler.restrictions import Bar


def node_routes(nodes: NodeControls) -> APIRouter:
    router = APIRouter(prefix="/v1/nodes", tags=["nodes"])

    @router.get("")
    def list_nodes(caller: Caller, cursor: Cursor = None, limit: Limit = 100) -> Listing[answers.Node]:
        """The live nodes that have devices."""
        return listing_of_all([node_answer(standing, caller) for standing in nodes.all()], cursor, limit)

    @router.post("/{node_id}/cordon")
    def cordon_node(caller: Caller, node_id: str) -> answers.Node:
        """Its jobs stay, and it gets no more."""
        caller.require(Role.ADMIN, "cordon a node")
        return node_answer(nodes.restrict(node_id, Bar.CORDONED), caller)

    @router.post("/{node_id}/drain")
    def drain_node(caller: Caller, node_id: str) -> answers.Node:
        """Its jobs finish their step and leave."""
        caller.require(Role.ADMIN, "drain a node")
        return node_answer(nodes.restrict(node_id, Bar.DRAINING), caller)

    @router.post("/{node_id}/uncordon")
    def uncordon_node(caller: Caller, node_id: str) -> answers.Node:
        """Ends a cordon or a drain, and lifts the quarantine of its devices."""
        caller.require(Role.ADMIN, "uncordon a node")
        return node_answer(nodes.uncordon(node_id), caller)

    return router
