"""One node of the embedded cluster. Usage: python -m everstep.service.cluster.local_node OPTIONS_AS_JSON"""

import json
import os
import select
import sys
import time
from pathlib import Path

from everstep.service.cluster.embedded import HEAD_READY
from everstep.service.cluster.ray_private import start_node
from everstep.workers.processes import linux


def main() -> None:
    linux.die_with_parent()
    options = json.loads(sys.argv[1])
    is_head, head_ready = "gcs_address" not in options, Path(options["temp_dir"], HEAD_READY)
    while not (is_head or head_ready.exists()):
        time.sleep(0.02)
    # Nodes that start together would choose the same names.
    sockets = {name: f"{options['temp_dir']}/{name}-{os.getpid()}" for name in ("raylet", "plasma_store")}
    vital = start_node(is_head, **options, **{f"{name}_socket_name": path for name, path in sockets.items()})
    head_ready.touch()
    select.select([os.pidfd_open(pid) for pid in vital], [], [])
    os._exit(1)


if __name__ == "__main__":
    main()
