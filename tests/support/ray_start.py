"""Ray's `ray start`, but that it is told the host's address and need not probe for it."""

import os

from ray._private import ray_constants, services
from ray.scripts.scripts import main

# Only here: the node's processes keep the setting that stops their probes too.
ray_constants.ENABLE_RAY_CLUSTER = True
services.node_ip_address_from_perspective = lambda address=None: os.environ["HOST_ADDRESS"]
main()
