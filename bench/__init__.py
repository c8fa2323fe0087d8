"""Benchmarks of ckptd beside its limits and its peers. Run them with bench/run."""
