#!/usr/bin/env bash
# Run this once on every host. Its arguments are the training script and that script's own.
#
#   HEAD       the address of the host that keeps the rendezvous; the job ends if this one is lost
#   ADDRESS    this host's address, as the others reach it
#   NODES      the number of hosts, or MIN:MAX to go on with fewer
#   PROCESSES  processes on this host, one per GPU (default 1)
#   INTERFACE  the network interface that has ADDRESS (default eth0)
#   RESTARTS   how often the job starts again after an error or the loss of a host (default 100)
set -euo pipefail
: "${HEAD:?set it to the address of the first host}" "${ADDRESS:?set it to the address of this host}"
: "${NODES:?set it to the number of hosts, or MIN:MAX}" "${PROCESSES:=1}" "${INTERFACE:=eth0}" "${RESTARTS:=100}"

export GLOO_SOCKET_IFNAME=$INTERFACE NCCL_SOCKET_IFNAME=$INTERFACE
# Gradients inside a host and weights between hosts are in flight together, on two communicators.
export NCCL_LAUNCH_ORDER_IMPLICIT=1
# A fresh store for each restart, so that no process reads the addresses of the dead ones.
export TORCH_DISABLE_SHARE_RDZV_TCP_STORE=1

is_host=0
if [[ $ADDRESS == "$HEAD" ]]; then is_host=1; fi

# With torchrun's default timeouts, a restart spends most of a minute waiting for the lost host.
exec torchrun \
    --nnodes="$NODES" --nproc-per-node="$PROCESSES" --max-restarts="$RESTARTS" --local-addr="$ADDRESS" \
    --rdzv-backend=c10d --rdzv-endpoint="$HEAD:29400" --rdzv-id=lightning_dopt \
    --rdzv-conf="is_host=$is_host,last_call_timeout=3,keep_alive_interval=1" \
    "$@"
