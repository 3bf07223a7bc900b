#!/bin/sh
# Runs slow_link.py on 8 nodes of one rank, each with a link of $RATE both ways. A node is a
# network namespace with its own host name, on a bridge in one more that nothing else can reach.
set -eu
if [ "${1-}" != inside ]; then
  exec unshare --map-root-user --net --mount "$0" inside "$@"
fi
shift
mount -t tmpfs none /run
ip link add bridge type bridge
ip link set bridge up

export WORLD_SIZE=8 MASTER_ADDR=192.0.2.1 MASTER_PORT=29500 RATE="${RATE:-100mbit}"
export GLOO_SOCKET_IFNAME=eth0 OMP_NUM_THREADS=1 TORCH_CPP_LOG_LEVEL=ERROR HF_HUB_OFFLINE=1
jobs=
for rank in $(seq 0 $((WORLD_SIZE - 1))); do
  node=node$rank
  ip netns add "$node"
  ip link add "port$rank" type veth peer name eth0 netns "$node"
  ip link set "port$rank" master bridge up
  ip -n "$node" address add "192.0.2.$((rank + 1))/24" dev eth0
  ip -n "$node" link set eth0 up
  ip -n "$node" link set lo up
  # A small burst, or a small model would pass on the credit that is saved up between steps.
  tc -n "$node" qdisc add dev eth0 root tbf rate "$RATE" burst 16kb latency 1s
  tc qdisc add dev "port$rank" root tbf rate "$RATE" burst 16kb latency 1s
  RANK=$rank ip netns exec "$node" unshare --uts sh -c 'hostname "$0" && exec "$@"' "$node" \
    python -m benchmarks.local_steps.slow_link "$@" &
  jobs="$jobs $!"
done
status=0
for job in $jobs; do
  wait "$job" || status=1
done
exit $status
