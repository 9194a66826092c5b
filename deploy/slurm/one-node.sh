#!/bin/bash
# Runs a command beside a throwaway Slurm of one node, to try the scripts here. It needs root, and
# Debian's slurmctld, slurmd, slurm-client, munge and iproute2.
#
#     deploy/slurm/one-node.sh pytest -n0 tests/test_slurm.py
#
# Slurm gets its own network, host name and processes: nothing can reach it, and nothing outlives the command.
set -euo pipefail
: "${1:?give a command to run}"
if [[ ! ${DCGEMM_TRIAL_SLURM:-} ]]; then
    DCGEMM_TRIAL_SLURM=$(mktemp -d)
    export DCGEMM_TRIAL_SLURM
    trap 'rm -r "$DCGEMM_TRIAL_SLURM"' EXIT
    unshare --net --uts --pid --fork --kill-child --mount-proc "$0" "$@"
    exit
fi
folder=$DCGEMM_TRIAL_SLURM

hostname localhost
ip link set lo up
ip address add 192.0.2.1/32 dev lo # Slurm resolves no name on a host that has only 127.0.0.1

mungekey --keyfile "$folder/munge.key"
munged --force --key-file "$folder/munge.key" --socket "$folder/munge" \
    --pid-file "$folder/munge.pid" --log-file "$folder/munge.log" --seed-file "$folder/munge.seed" 2>/dev/null

export SLURM_CONF=$folder/slurm.conf
cat >"$SLURM_CONF" <<EOF
ClusterName=trial
SlurmctldHost=localhost
AuthInfo=socket=$folder/munge,cred_expire=5
StateSaveLocation=$folder
SlurmdSpoolDir=$folder/spool
SlurmctldPidFile=$folder/slurmctld.pid
SlurmdPidFile=$folder/slurmd.pid
MailProg=/bin/true
ProctrackType=proctrack/linuxproc
SelectType=select/cons_tres
SelectTypeParameters=CR_CPU_Memory
SchedulerParameters=sched_interval=1,batch_sched_delay=0
SlurmdParameters=config_overrides
NodeName=localhost CPUs=2 RealMemory=4096
PartitionName=trial Nodes=ALL Default=YES
EOF
slurmctld -D 2>"$folder/slurmctld.log" &
slurmd -D 2>"$folder/slurmd.log" &
for _ in {1..60}; do
    if [[ $(sinfo --noheader --format=%t) == idle ]]; then
        "$@"
        exit
    fi
    sleep 1
done
tail "$folder"/*.log >&2
exit 1
