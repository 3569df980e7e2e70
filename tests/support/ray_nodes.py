"""Starts a Ray node for each home that it reads. `ray start` joins no cluster on loopback."""

import os
import sys

from ray.cluster_utils import Cluster

cluster = Cluster()
for home in map(str.strip, sys.stdin):
    os.environ.update(HOME=home, WHERRY_CACHE=f"{home}/cache")
    node = cluster.add_node(num_cpus=1, include_dashboard=False, dashboard_agent_listen_port=0)
    print(cluster.address, node.all_processes["raylet"][0].process.pid, flush=True)
