"""Models whose weights are not all in memory: offloaded by accelerate, or sharded by FSDP2."""
