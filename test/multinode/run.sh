#!/bin/sh
# A torchrun job on three nodes of 3, 2 and 1 ranks. Each node has its own host name and network
# namespace, and all of them hang on a bridge inside one more namespace that nothing else can reach.
set -eu
if [ "${1-}" != inside ]; then
  exec unshare --map-root-user --net --mount "$0" inside
fi
mount -t tmpfs none /run
ip link add bridge type bridge
ip link set bridge up

node=0
jobs=
for ranks in 3 2 1; do
  ip netns add node$node
  ip link add port$node type veth peer name eth0 netns node$node
  ip link set port$node master bridge up
  ip -n node$node address add 192.0.2.$((node + 1))/24 dev eth0
  ip -n node$node link set eth0 up
  ip -n node$node link set lo up
  GLOO_SOCKET_IFNAME=eth0 OMP_NUM_THREADS=1 TORCH_CPP_LOG_LEVEL=ERROR \
    ip netns exec node$node unshare --uts sh -c 'hostname "$0" && exec "$@"' node$node \
    timeout 300 torchrun --nnodes 3 --node-rank $node --nproc-per-node $ranks \
    --master-addr 192.0.2.1 --master-port 29500 "$(dirname "$0")/job.py" &
  jobs="$jobs $!"
  node=$((node + 1))
done
status=0
for job in $jobs; do
  wait "$job" || status=1
done
exit $status
