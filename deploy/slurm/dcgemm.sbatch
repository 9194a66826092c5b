#!/bin/bash
# Runs one dcgemm command on a Dask cluster that fills the allocation. After a requeue it carries on.
#
#     sbatch --nodes=8 deploy/slurm/dcgemm.sbatch gemm A.zarr B.zarr C.zarr --op-b C
#
# Submit it from a folder that all nodes share, with dcgemm's environment active. Each task is one worker.
#
#SBATCH --job-name=dcgemm
#SBATCH --ntasks-per-node=1
#SBATCH --cpus-per-task=16
#SBATCH --mem=64G
#SBATCH --time=4:00:00
#SBATCH --requeue
#SBATCH --signal=B:USR1@90
#SBATCH --open-mode=append
set -euo pipefail
: "${1:?give the arguments of dcgemm, such as: gemm A.zarr B.zarr C.zarr}"

# A worker gets its share of the node's memory, less 1 GiB for the scheduler and the client.
# dcgemm takes its budget from that limit.
tasks=$SLURM_NTASKS_PER_NODE cores=$SLURM_CPUS_PER_TASK
workers=${SLURM_NTASKS:-$((SLURM_JOB_NUM_NODES * tasks))}
node_mib=${SLURM_MEM_PER_NODE:-$((${SLURM_MEM_PER_CPU:-0} * cores * tasks))}
if ((node_mib == 0)); then # --mem=0: all that a node has
    node_mib=$(sinfo --noheader --Node --nodes="$SLURM_JOB_NODELIST" --sort=m --format=%m | sed -n 1p)
fi
worker_mib=$(((node_mib - 1024) / tasks))
if ((worker_mib < 400)); then
    echo "Ask for --mem=$((1024 + 400 * tasks))M or more. This job has ${node_mib}M a node." >&2
    exit 2
fi

# A new private folder for each attempt, so that a dead scheduler's file is never found.
folder=$(mktemp -d "$PWD/.dcgemm-job-$SLURM_JOB_ID-XXXXXX")
file=$folder/scheduler.json pem=$folder/tls.pem log=dask-$SLURM_JOB_ID.log
trap 'rm -r "$folder"; kill %1 2>/dev/null || true' EXIT # the scheduler; Slurm ends the workers
# Slurm does not requeue a job that runs out of time, so do that just before: but not for ever.
trap '((${SLURM_RESTART_COUNT:-0} < 20)) && scontrol requeue "$SLURM_JOB_ID"; wait' USR1

# Without TLS, anyone who can reach a node could run code as you.
openssl req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -subj /CN=dcgemm -days 365 \
    -keyout "$pem" -out "$pem" 2>>"$log"
export DASK_DISTRIBUTED__COMM__REQUIRE_ENCRYPTION=True DASK_DISTRIBUTED__COMM__TLS__CA_FILE=$pem
export DASK_DISTRIBUTED__COMM__TLS__{SCHEDULER,WORKER,CLIENT}__{CERT,KEY}="$pem"

# For a faster network, replace --host by --interface ib0. The workers follow.
dask scheduler --protocol tls --host "$(hostname)" --port 0 --scheduler-file "$file" \
    --dashboard-address 127.0.0.1:8787 --preload dcgemm.dashboard.serving 2>>"$log" &
until [[ -s $file ]]; do
    kill -0 %1 2>/dev/null || { tail "$log" >&2; exit 1; }
    sleep 1
done
srun --cpus-per-task="$cores" dask worker --scheduler-file "$file" --death-timeout 120 --nthreads "$cores" \
    --memory-limit "${worker_mib}MiB" --no-dashboard --dashboard-address 127.0.0.1:0 2>>"$log" &

# The plan is made for the workers that are there, so wait for all. The log then shows what they have.
dcgemm doctor --scheduler-file "$file" --workers "$workers" --timeout 300 >&2
dcgemm "$@" --scheduler-file "$file" &
wait $! # in the background, or bash would put off the traps until it ends
