"""`ckpt selftest`: trains, kills and resumes a small model in each capture mode that this machine can run."""
