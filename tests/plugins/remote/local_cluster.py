"""Runs a Ray cluster of a head and two workers on loopback, prints its address, and stops when its input closes."""

import sys

from ray._private.node import Node
from ray.cluster_utils import Cluster

if __name__ == "__main__":
    # The head's API server asks cloud metadata addresses where it runs, even with usage reporting off.
    Node.start_api_server = lambda *args, **kwargs: None
    small = {"object_store_memory": 300 * 2**20, "node_ip_address": "127.0.0.1"}
    cluster = Cluster(initialize_head=True, head_node_args={"num_cpus": 0, "include_dashboard": False, **small})
    try:
        for _ in range(2):
            cluster.add_node(num_cpus=1, **small)
        print(f"address {cluster.address}", flush=True)
        sys.stdin.read()
    finally:
        cluster.shutdown()
