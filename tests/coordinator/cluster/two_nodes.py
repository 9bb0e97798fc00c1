"""A Ray cluster of two nodes on loopback. It prints its address, and lasts until its stdin ends."""

import sys

from duoscore.coordinator.cluster.connection import without_dashboard
from ray.cluster_utils import Cluster

cluster = Cluster()
with without_dashboard():
    cluster.add_node(include_dashboard=False, no_monitor=True)
cluster.add_node()
print(cluster.address, flush=True)
sys.stdin.read()
cluster.shutdown()
