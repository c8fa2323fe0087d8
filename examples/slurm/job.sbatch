#!/bin/bash
# Trains on several nodes, keeps the last step however the job ends, and queues itself again when its time is up.
# usage: sbatch job.sbatch ../elastic/train.py SHARED_DIRECTORY [STEPS]

#SBATCH --job-name=train
#SBATCH --nodes=2
#SBATCH --ntasks-per-node=1
#SBATCH --time=04:00:00
#SBATCH --requeue
#SBATCH --open-mode=append
# Notice of the time limit, for this script alone. Make it longer than one checkpoint takes to write.
#SBATCH --signal=B:USR1@300
# Add your GPUs, and a --mem that holds the rings too: three times each node's share of the state.

head=$(scontrol show hostnames "$SLURM_JOB_NODELIST" | head -n 1)

# On SIGTERM each node's `ckpt run` holds its step open until the last snapshot is durable. It runs in the
# background, since bash runs a trap only between commands.
srun --kill-on-bad-exit=0 ckpt run -- torchrun --nnodes="$SLURM_JOB_NUM_NODES" \
  --nproc-per-node="${SLURM_GPUS_ON_NODE:-1}" --rdzv-backend=c10d --rdzv-id="$SLURM_JOB_ID" \
  --rdzv-endpoint="$head:$((20000 + SLURM_JOB_ID % 10000))" "$@" &
step=$!

stop_and_requeue() {
  scancel --signal=TERM "$SLURM_JOB_ID"  # the steps, and not this script
  wait "$step"
  scontrol requeue "$SLURM_JOB_ID"
}
trap stop_and_requeue USR1
wait "$step"
