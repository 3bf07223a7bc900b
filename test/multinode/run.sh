#!/bin/sh
# A torchrun job on three nodes of 3, 2 and 1 ranks.
here=$(dirname "$0")
exec "$here/../../tools/on-nodes" 3 sh -c 'exec timeout 300 torchrun --nnodes 3 --node-rank $NODE \
  --nproc-per-node $((3 - NODE)) --master-addr $MASTER_ADDR --master-port $MASTER_PORT "$0"' \
  "$here/job.py"
