"""ckpt beside CRIU, its cost between checkpoints, and how it scales. Run `python -m benchmarks --help`."""
