"""What the commands of the coordinator, the worker and the benchmark share: options, config files and output files."""
