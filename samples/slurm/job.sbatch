#!/bin/sh
# Runs any command until it is done, through time limits and pre-emption:
#
#     sbatch job.sbatch ./solver input.dat
#     sbatch --ntasks=2 job.sbatch mpiexec -launcher fork -n 2 ./solver
#
#SBATCH --nodes=1
#SBATCH --time=4:00:00
#SBATCH --requeue
#SBATCH --signal=B:USR1@300
#SBATCH --open-mode=append
#SBATCH --output=slurm-%j.out
#SBATCH --error=slurm-%j.err

# USR1 is the warning asked for above; TERM comes with pre-emption. Without `exec`, the shell would get the warning.
exec ckpt run --resume --interval 30m --exit-on USR1 --exit-on TERM --requeue --events "slurm-$SLURM_JOB_ID.events" "$@"
