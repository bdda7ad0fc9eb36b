#!/bin/bash
# Usage: two_hosts.sh FOLDER COMMAND...
# Runs the command on node1, which can log in to node2 and has a Slurm over both. Start it under
# `unshare`, in new namespaces of every kind. Then all that it makes ends with it, but for FOLDER.
set -euo pipefail
folder=$1
shift
cd "$folder"

become() {
    hostname "$1"
    mount -t sysfs sysfs /sys # MPI looks there for this host's network interfaces.
    mount -t tmpfs tmpfs /run
    mount -t tmpfs tmpfs /dev/shm
    mkdir /run/sshd
    cat /proc/sys/kernel/random/uuid >/run/boot_id
    mount --bind /run/boot_id /proc/sys/kernel/random/boot_id
    ip link set lo up
}

serve() {
    ip address add "$1/24" dev cable
    ip link set cable up
    until ip link show cable | grep -q "state UP"; do sleep 0.05; done
    /usr/sbin/sshd -f "$PWD/sshd_config"
    slurmd
}

printf '127.0.0.1 localhost\n10.77.0.1 node1\n10.77.0.2 node2\n' >hosts
ssh-keygen -q -t ed25519 -N "" -f key
cat >sshd_config <<END
HostKey "$folder/key"
AuthorizedKeysFile "$folder/key.pub"
StrictModes no
UsePAM yes
PasswordAuthentication no
SetEnv "HOME=$folder"
END
cat >ssh_config <<END
IdentityFile "$folder/key"
UserKnownHostsFile /dev/null
StrictHostKeyChecking no
LogLevel ERROR
END
cat >slurm.conf <<END
ClusterName=test
SlurmctldHost=node1
AuthType=auth/none
CredType=cred/none
ProctrackType=proctrack/linuxproc
TaskPlugin=task/none
MailProg=/bin/true
StateSaveLocation=/run/slurmctld
SlurmdSpoolDir=/run/slurmd
TmpFS=/run
SlurmdParameters=config_overrides
NodeName=node[1-2] CPUs=16
PartitionName=all Nodes=ALL Default=YES
END
echo CgroupPlugin=cgroup/v1 >cgroup.conf
mount --bind hosts /etc/hosts
mount --bind ssh_config /etc/ssh/ssh_config
export HOME=$folder SLURM_CONF=$folder/slurm.conf
export -f become serve

become node1
mkfifo made joined
unshare --net --uts --mount --ipc --pid --fork --mount-proc bash -euc \
    'become node2; echo >made; read <joined; serve 10.77.0.2; sleep infinity' &
read -r <made
ip link add cable type veth peer name cable netns $!
echo >joined
serve 10.77.0.1
slurmctld
until [ "$(sinfo --noheader --states=idle --format=%D)" = 2 ]; do sleep 0.1; done
"$@"
