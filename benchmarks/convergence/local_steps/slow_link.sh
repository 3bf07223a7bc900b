#!/bin/sh
# Runs slow_link.py on 8 nodes of one rank, each with a link of $RATE both ways.
export WORLD_SIZE=8 RATE="${RATE:-100mbit}" HF_HUB_OFFLINE=1
exec "$(dirname "$0")/../../../tools/on-nodes" $WORLD_SIZE \
  sh -c 'RANK=$NODE exec python -m benchmarks.convergence.local_steps.slow_link "$@"' sh "$@"
