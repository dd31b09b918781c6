"""Real systems for the tests: other kernels and CPUs under QEMU, Slurm and HTCondor. All need root to start."""
