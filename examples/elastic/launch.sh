#!/usr/bin/env bash
# Run this on each node, and again on any that is to replace or join them. The job goes on with one to four.
# usage: launch.sh HEAD_NODE SHARED_DIRECTORY [STEPS]
set -euo pipefail

# torchrun's workers otherwise share a store that a new node cannot join.
export TORCH_DISABLE_SHARE_RDZV_TCP_STORE=1

# `ckpt run` keeps a container alive until the last snapshot is durable.
exec ckpt run -- torchrun --nnodes="${NODES:-1:4}" --nproc-per-node="${RANKS_PER_NODE:-1}" --max-restarts=100 \
  --rdzv-backend=c10d --rdzv-endpoint="$1:29400" --rdzv-id=example \
  "$(dirname "$0")/train.py" "${@:2}"
