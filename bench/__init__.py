"""The benchmark: workloads, the floor and the baselines."""
