#!/usr/bin/env bash
# A real node, `real`, for the cluster whose directory this is run in: containerd and the kubelet.
# They get namespaces and cgroups of their own, which go again on SIGTERM. It needs cgroup version 1.
set -euo pipefail

# Each hierarchy's name, and this process's place in it.
hierarchies() {
    sed -nE 's/^[1-9][0-9]*:(name=)?([^:]+):(.*)/\2 \3/p' /proc/self/cgroup
}

outside() {
    local groups=() name path group
    while read -r name path; do
        group=/sys/fs/cgroup/$name$path/hotberth-test-$$
        mkdir "$group"
        groups+=("$group")
        if [[ $name == cpuset ]]; then
            cat "$group/../cpuset.cpus" >"$group/cpuset.cpus"
            cat "$group/../cpuset.mems" >"$group/cpuset.mems"
        fi
    done < <(hierarchies)
    ((${#groups[@]})) || { echo "this machine has no cgroups of version 1" >&2; exit 1; }
    (
        for group in "${groups[@]}"; do echo "$BASHPID" >"$group/cgroup.procs"; done
        exec setpriv --pdeathsig KILL unshare --cgroup --ipc --mount --pid --uts --mount-proc --kill-child "$0" inside
    ) &
    trap 'kill -KILL $!' TERM
    wait || wait
    for group in "${groups[@]}"; do
        until find "$group" -depth -type d -exec rmdir {} + 2>/dev/null; do sleep 0.1; done
    done
}

# An image with nothing but BusyBox. It stands in for the sandbox's too.
make_image() {
    mkdir -p image/root/bin
    cp /bin/busybox image/root/bin
    for program in sh sleep; do ln -s busybox "image/root/bin/$program"; done
    tar -cf image/layer.tar -C image/root bin
    cat >image/config.json <<EOF
{
  "os": "linux",
  "architecture": "$(dpkg --print-architecture)",
  "config": { "Env": ["PATH=/usr/local/bin:/bin"], "Cmd": ["sleep", "86400"] },
  "rootfs": { "type": "layers", "diff_ids": ["sha256:$(sha256sum <image/layer.tar | cut -c -64)"] }
}
EOF
    echo '[{ "RepoTags": ["busybox:1"], "Config": "config.json", "Layers": ["layer.tar"] }]' >image/manifest.json
    tar -cf image.tar -C image manifest.json config.json layer.tar
}

isolate() {
    local name setting
    hostname real
    umount --recursive /sys/fs/cgroup
    mount -t tmpfs none /sys/fs/cgroup
    while read -r name _; do
        mkdir "/sys/fs/cgroup/$name"
        mount -t cgroup -o "${name/systemd/none,name=systemd}" none "/sys/fs/cgroup/$name"
    done < <(hierarchies)
    mount -t tmpfs none /run
    mkdir lib log
    mount --bind lib /var/lib
    mount --bind log /var/log
    # The kubelet would set these for the whole machine.
    for setting in vm/{overcommit_memory,panic_on_oom} kernel/{panic,panic_on_oops,keys/root_max{keys,bytes}}; do
        cp "/proc/sys/$setting" "/run/${setting##*/}"
        mount --bind "/run/${setting##*/}" "/proc/sys/$setting"
    done
    mount --make-rshared /
}

inside() {
    make_image
    isolate
    # Pods use the host's network, but without some configuration the node would not be ready.
    mkdir /run/cni
    echo '{ "name": "none", "cniVersion": "0.4.0", "plugins": [{ "type": "loopback" }] }' >/run/cni/none.conflist
    cat >containerd.toml <<EOF
version = 2
disabled_plugins = ["io.containerd.internal.v1.opt"]
[plugins."io.containerd.grpc.v1.cri"]
sandbox_image = "busybox:1"
disable_apparmor = true
restrict_oom_score_adj = true
cni.conf_dir = "/run/cni"
EOF
    cat >kubelet.yaml <<EOF
apiVersion: kubelet.config.k8s.io/v1beta1
kind: KubeletConfiguration
authentication: { anonymous: { enabled: true }, webhook: { enabled: false } }
authorization: { mode: AlwaysAllow }
evictionHard: { memory.available: 1Mi }
failCgroupV1: false
failSwapOn: false
imageGCHighThresholdPercent: 100
makeIPTablesUtilChains: false
oomScoreAdj: 0
resolvConf: ""
syncFrequency: 2s
volumePluginDir: /run/volume-plugins
EOF
    containerd --config containerd.toml &
    ctr --connect-timeout 60s --namespace k8s.io images import image.tar
    # The kubelet takes no loopback address for its own.
    ip address add 10.1.0.1/32 dev lo
    "$KUBERNETES_BIN/kubelet" --config kubelet.yaml --kubeconfig admin.json --node-ip 10.1.0.1 &
    wait
}

"${1:-outside}"
