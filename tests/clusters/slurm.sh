#!/bin/bash
# Runs jobs through `--via srun`, on a real Slurm with two nodes of two simulated GPUs. It needs root and
# the packages of test.sh, and installs Debian's packages without starting their services.
#     slurm.sh EVENBEAT
set -euo pipefail
root=$(realpath "$(dirname "$0")/../..")
evenbeat=$(realpath "$1")

missing=()
for service in munge slurmctld slurmd; do
    [[ -e /lib/systemd/system/$service.service ]] || missing+=("$service")
done
((${#missing[@]} == 0)) || (
    # Debian asks this file whether to start a new service. Those are then disabled for later boots too.
    if [[ ! -e /usr/sbin/policy-rc.d ]]; then
        trap 'rm /usr/sbin/policy-rc.d' EXIT
        install -m 755 <(printf '#!/bin/sh\nexit 101\n') /usr/sbin/policy-rc.d
    fi
    apt-get update
    DEBIAN_FRONTEND=noninteractive apt-get install --yes --no-install-recommends slurm-wlm munge iproute2
    for service in "${missing[@]}"; do rm -f "/etc/systemd/system/multi-user.target.wants/$service.service"; done
)
source "$root/tests/clusters/isolate.sh"
export HOME=$work/home SLURM_CONF=$work/slurm.conf
unset XDG_{CACHE,CONFIG,STATE}_HOME EVENBEAT_{CONFIG,STORE}
cd "$work"
mkdir home state
hipcc --offload-arch=gfx90a -w "$root/tests/clusters/every_gpu.hip" -o every_gpu

cat >slurm.conf <<END
ClusterName=test
SlurmctldHost=localhost(127.0.0.1)
SlurmUser=root
AuthInfo=socket=$work/munge.socket
StateSaveLocation=$work/state
SlurmdSpoolDir=$work/spool-%n
SlurmctldPidFile=$work/slurmctld.pid
SlurmdPidFile=$work/slurmd-%n.pid
MailProg=/bin/true
MpiDefault=none
ProctrackType=proctrack/linuxproc
TaskPlugin=task/none
SelectType=select/cons_tres
SlurmdParameters=config_overrides
GresTypes=gpu
NodeName=one NodeHostname=localhost NodeAddr=127.0.0.1 Port=7001 CPUs=4 Gres=gpu:2
NodeName=two NodeHostname=localhost NodeAddr=127.0.0.1 Port=7002 CPUs=4 Gres=gpu:2
PartitionName=all Nodes=ALL Default=YES
END
# A GPU must be a device's file.
mknod gpu0 c 1 3
mknod gpu1 c 1 5
echo "Name=gpu File=$work/gpu[0-1]" >gres.conf
mungekey --create --keyfile munge.key
munged --foreground --force --key-file munge.key --socket "$work/munge.socket" --pid-file munge.pid \
    --seed-file munge.seed &>munged.log &
await test -S munge.socket
slurmctld -D &>slurmctld.log &
for node in one two; do slurmd -D -N $node &>"slurmd-$node.log" & done
is_idle() { [[ $(sinfo --noheader --format '%D %t') == '2 idle' ]]; }
await is_idle
srun --version

# Starts a run in the background. Its output is in run.log.
start() {
    : >run.log
    "$evenbeat" run --backend sim --arena 64MiB --rate 20M "$@" &>run.log </dev/null &
    run=$!
}
says() { grep -q -- "$1" run.log; }
has_no_server() { ! grep -qszx 'launche[d]\|worke[r]\|daemo[n]' /proc/[0-9]*/cmdline; }
# Takes the case's name, the exit status and what must have been said.
ends() {
    local status=0 words
    wait $run || status=$?
    ((status == $2)) || fail "$1: the exit status is $status"
    for words in "${@:3}"; do says "$words" || fail "$1: it did not say '$words'"; done
    await is_idle
    await has_no_server
    echo "ok: $1"
    sed 's/^/    /' run.log | uniq
}

start --via 'srun -N2 --gres=gpu:2' ./every_gpu
ends 'one srun gives two nodes, which are dialled' 0 copying 'over UDP' 'right on 4 GPUs'

start --via 'srun -N2 --gres=gpu:1 --label' --direct off ./every_gpu
ends 'both go through the streams of one srun' 0 'over TCP' 'right on 2 GPUs'
! says copying && ! says 'store was cold' || fail 'the second job found nothing of the first'

start --via 'srun -w one --gres=gpu:1' --via 'srun -w two --gres=gpu:1' ./every_gpu
ends 'two jobs serve one session' 0 'right on 2 GPUs'

for key in host client; do ssh-keygen -q -t ed25519 -N '' -f $key; done
mkdir -p /run/sshd
/usr/sbin/sshd -D -e -f /dev/null -h "$work/host" -o "AuthorizedKeysFile=$work/client.pub" -o StrictModes=no \
    -o PidFile=none -o "SetEnv=HOME=$HOME SLURM_CONF=$SLURM_CONF" &>sshd.log &
await grep -q listening sshd.log
echo "127.0.0.1 $(cat host.pub)" >known
start --via 'ssh -F none -i client -o UserKnownHostsFile=known 127.0.0.1 srun -N2 --gres=gpu:1' ./every_gpu
ends 'srun runs on a login node, behind ssh' 0 'over TCP' 'right on 2 GPUs'

start --via 'srun --gres=gpu:1' --gpus 2 ./every_gpu
ends 'it takes no GPU that it was not given' 125 'was given 1'

start --via 'srun --gres=gpu:3' ./every_gpu
ends "Slurm's refusal is shown" 125 'Requested node configuration is not available' 'started no shell'

for ending in runs 'is given up'; do
    blocker=$(sbatch --parsable -N2 --gres=gpu:2 --output /dev/null --wrap 'sleep 600')
    await grep -q "sched: Allocate JobId=$blocker \|backfill: Started JobId=$blocker " slurmctld.log
    start --via 'srun --gres=gpu:2' ./every_gpu
    await says 'queued and waiting for resources'
    if [[ $ending == runs ]]; then
        scancel "$blocker"
        ends "a job waits in the queue, and then $ending" 0 'right on 2 GPUs'
    else
        kill $run
        await bash -c '[[ -z $(squeue --noheader --states PENDING) ]]'
        scancel "$blocker"
        ends "a job waits in the queue, and then $ending" 143
    fi
done

for direct in 7441-7460 off; do
    start --via 'srun -N2 --gres=gpu:1 --job-name doomed' --direct $direct ./every_gpu for-ever
    await says 'right on 2 GPUs'
    scancel --name doomed
    ends "scancel gives a named error, with --direct $direct" 1 CANCELLED \
        'evenbeat: error: .*\(the server was stopped\|ended with its command: `srun`\)'
done

start --via 'srun -N2 --gres=gpu:1' ./every_gpu for-ever
await says 'right on 2 GPUs'
kill -KILL $run
ends 'a killed client frees its nodes' 137
echo 'all passed'
