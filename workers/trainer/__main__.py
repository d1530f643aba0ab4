"""The trainer with no cluster: torchrun ... -m everstep.workers.trainer OUTPUT [--tp N] [--pp N] [--cp N].

It trains the run that OUTPUT/run.json describes from its initial weights, prints each step as JSON, and saves nothing.
"""

import argparse
import dataclasses
import json
import os

import torch
import torch.distributed as dist

from everstep.workers.contract.launch import Launch
from everstep.workers.contract.layout import Layout
from everstep.workers.contract.link import (
    Drill,
    InMemory,
    Listening,
    ProfileOrder,
    RunChange,
    Signal,
    SlotFilled,
    SlotGrant,
    SlotRequest,
)
from everstep.workers.contract.reports import StepRecord, TrainerMessage
from everstep.workers.contract.snapshots import Address
from everstep.workers.parallel.mesh import join_mesh
from everstep.workers.processes.progress import Progress
from everstep.workers.records.run_record import require_record
from everstep.workers.storage.output import Output
from everstep.workers.trainer.device import choose_kernels, claim_core
from everstep.workers.trainer.loop import Trainer


class PrintingLink:
    def send(self, message: TrainerMessage | SlotFilled | Listening) -> None:
        if isinstance(message, StepRecord):
            print(json.dumps(dataclasses.asdict(message)), flush=True)

    def request_slot(self, request: SlotRequest) -> SlotGrant:
        return SlotGrant(0, None)

    def take_signal(self, signal: Signal) -> bool:
        return False

    def wait_for(self, *signals: Signal) -> Signal:
        raise RuntimeError("with no controller, no signal ever comes")

    def take_change(self) -> RunChange | None:
        return None

    def take_drill(self) -> Drill | None:
        return None

    def take_profile_order(self) -> ProfileOrder | None:
        return None


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("output")
    for size in ("--tp", "--pp", "--cp", "--micro-batch-size"):
        parser.add_argument(size, type=int, default=1)
    options = parser.parse_args()
    config = require_record(Output(options.output)).config
    choose_kernels(config.train.deterministic)
    if torch.cuda.is_available():
        device = torch.device("cuda", int(os.environ["LOCAL_RANK"]))
        torch.cuda.set_device(device)
    else:
        device = claim_core()
    store, rank, world_size = next(dist.rendezvous("env://"))
    dp, left_over = divmod(world_size, options.tp * options.pp * options.cp)
    if left_over:
        parser.error(f"The product of --tp, --pp and --cp must divide the {world_size} processes")
    layout = Layout(dp, options.tp, options.pp, options.cp, micro_batch_size=options.micro_batch_size)
    launch = Launch(config, 0, layout, Address(os.environ["MASTER_ADDR"], int(os.environ["MASTER_PORT"])))
    trainer = Trainer(launch, join_mesh(layout, rank, device, store, Progress()), PrintingLink())
    trainer.load(InMemory())
    trainer.train()
    dist.barrier()
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
