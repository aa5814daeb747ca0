#!/usr/bin/env bash
# Four Slurm nodes on one machine, until standard input closes. Run it as root under
#   unshare --pid --net --mount --uts --ipc --fork --kill-child --mount-proc
# so that no signal, port or cgroup of the cluster can touch the host.
set -euo pipefail
[ $$ = 1 ] || { echo "not in a PID namespace of its own" >&2; exit 1; }

for hidden in /sys/fs/cgroup /run; do mount -t tmpfs -o mode=755 tmpfs $hidden; done
home=/run/slurm-test
nodes=(n1 n2 n3 n4)
mkdir -p /run/munge $home/state
hostname localhost
ip link set lo up
ip address add 127.0.0.2/8 dev lo  # name look-ups fail while 127.0.0.1 is the only address
echo "127.0.0.1 localhost ${nodes[*]}" > $home/hosts
mount --bind $home/hosts /etc/hosts

mungekey --create --keyfile=$home/munge.key
munged --force --key-file=$home/munge.key --log-file=$home/munge.log --pid-file=$home/munge.pid --seed-file=$home/munge.seed

for gpu in 0 1; do mknod $home/gpu$gpu c 1 3; done  # Slurm hands these out, and they are /dev/null
echo "Name=gpu File=$home/gpu[0-1]" > $home/gres.conf
echo "CgroupPlugin=cgroup/v1" > $home/cgroup.conf
export SLURM_CONF=$home/slurm.conf
cat > $SLURM_CONF <<SETTINGS
ClusterName=ucl
SlurmUser=root
SlurmctldHost=localhost
NodeName=n[1-4] NodeHostname=localhost NodeAddr=127.0.0.1 Port=[17001-17004] CPUs=64 RealMemory=500000 Gres=gpu:2
PartitionName=test Nodes=ALL Default=YES State=UP
PartitionName=urgent Nodes=ALL PriorityTier=2 State=UP
PreemptType=preempt/partition_prio
PreemptMode=REQUEUE
JobRequeue=0
MaxArraySize=2
GresTypes=gpu
SelectType=select/cons_tres
SlurmdParameters=config_overrides
ProctrackType=proctrack/linuxproc
TaskPlugin=task/none
MpiDefault=none
CommunicationParameters=NoInAddrAny,NoCtldInAddrAny
ReturnToService=2
# A requeued job waits for its credential to expire.
AuthInfo=cred_expire=5
SchedulerParameters=sched_interval=1,batch_sched_delay=0
KillWait=20
StateSaveLocation=$home/state
SlurmdSpoolDir=$home/%n
SlurmctldPidFile=$home/controller.pid
SlurmctldLogFile=$home/controller.log
SlurmdPidFile=$home/%n.pid
SlurmdLogFile=$home/%n.log
SETTINGS

slurmctld
for node in "${nodes[@]}"; do mkdir $home/"$node" && slurmd -N "$node"; done
for _ in {1..100}; do
  if [ "$(sinfo --noheader --partition=test --states=idle --format=%D)" = 4 ]; then
    echo ready
    cat > /dev/null
    exit
  fi
  sleep 0.3
done
tail $home/*.log >&2
exit 1
