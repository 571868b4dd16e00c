# shellcheck shell=bash disable=SC2154
# The backend for Debian machines without Docker: needs root and cgroup v1, and pulls no image. The node lives in its
# own network, mount, process and cgroup namespaces, so it has no route out and changes no setting of the host.

address=10.88.0.1
base=localhost/lorakeet-base
pause=localhost/lorakeet-pause:dev

prepare() {
  if ((EUID != 0)) || [[ $(stat -fc %T /sys/fs/cgroup) == cgroup2fs ]]; then
    echo "Docker is not running, and a cluster without it needs root and cgroup v1. Start Docker." >&2
    return 1
  fi
  fetch node
  local packages=(buildah busybox-static containerd containernetworking-plugins iproute2 iptables mmdebstrap procps runc)
  if ! dpkg --status "${packages[@]}" >/dev/null 2>&1; then
    apt-get update -qq
    DEBIAN_FRONTEND=noninteractive apt-get install -qq --no-install-recommends "${packages[@]}" >/dev/null
  fi
  local work; work=$(mktemp -d)
  if ! buildah inspect --type image $base >/dev/null 2>&1; then
    # Stands in for python:3.11-slim, from the host's own package sources.
    { cat /etc/apt/sources.list /etc/apt/sources.list.d/debian.sources 2>/dev/null || true; } |
      mmdebstrap --quiet --variant=apt --include=ca-certificates,python-is-python3,python3-venv bookworm "$work/root.tar" -
    printf 'FROM scratch\nADD root.tar /\nENV PATH=/usr/local/bin:/usr/sbin:/usr/bin\n' >"$work/Dockerfile"
    buildah build --quiet --isolation chroot --tag $base "$work"
  fi
  cp /bin/busybox "$work/sleep"
  printf 'FROM scratch\nCOPY sleep /\nCMD ["/sleep", "inf"]\n' >"$work/Dockerfile"
  buildah build --quiet --isolation chroot --layers --tag $pause "$work"
  rm -r "$work"
}

build() {
  # pip in the build trusts the host's certificates, and sees its local wheels if it has any.
  local options=(--volume /etc/ssl/certs:/etc/ssl/certs:ro)
  if [[ -d ${PIP_FIND_LINKS:-} ]]; then
    options+=(--volume "$PIP_FIND_LINKS:$PIP_FIND_LINKS:ro" --build-arg "PIP_FIND_LINKS=$PIP_FIND_LINKS")
  fi
  buildah build --quiet --isolation chroot --layers --build-arg BASE_IMAGE=$base "${options[@]}" --tag "$@"
}

node_pid() { [[ -e $state/pid ]] && pgrep --parent "$(<"$state/pid")" --full 'cluster node$'; }

inside() {
  local pid; pid=$(node_pid) || { echo "the cluster is not up" >&2; return 1; }
  nsenter --target "$pid" --net --mount --pid --uts --wd="$PWD" -- "$@"
}

load() {
  buildah push --quiet "$1" "docker-archive:$state/image.tar:$1"
  inside ctr --namespace k8s.io images import "$state/image.tar" >/dev/null
  rm "$state/image.tar"
}

start() {
  cp -r "$here"/bare/* "$state"
  cp /proc/self/cgroup "$state/cgroups"
  (cd "$root" && .venv/bin/python -m hack.control_plane credentials "$state" $address)
  setsid unshare --net --mount --pid --uts --cgroup --fork --kill-child --mount-proc "$here/cluster" node \
    </dev/null >"$state/node.log" 2>&1 &
  echo $! >"$state/pid"
  retry test -e "$state/started"
  retry load $pause
  retry inside kubectl wait --for condition=Ready nodes/node --timeout 1s
}

stop() {
  local pid controller path
  if pid=$(node_pid); then
    kill -KILL "$pid"  # the namespace's first process: the kernel ends all the others with it
    retry test ! -d "/proc/$pid"
  fi
  [[ -e $state/cgroups ]] || return 0
  while IFS=: read -r _ controller path; do
    find "/sys/fs/cgroup/${controller#name=}$path/kubepods" -depth -type d -delete 2>/dev/null || true
  done <"$state/cgroups"
}

private_copy() { local copy=$state/${1//\//-}; cat >"$copy"; mount --bind "$copy" "$1"; }

run_node() {
  cd "$state" || return
  hostname node
  printf '127.0.0.1 localhost\n%s node\n' $address | private_copy /etc/hosts
  private_copy /etc/resolv.conf </dev/null
  # The kubelet writes these, and they are not namespaced.
  for knob in /proc/sys/{vm/{overcommit_memory,panic_on_oom},kernel/{panic,panic_on_oops,keys/root_max{keys,bytes}}}; do
    if [[ -e $knob ]]; then private_copy "$knob" <<<"$(<"$knob")"; fi
  done
  for folder in /run /var/log /var/lib/{kubelet,cni} /sys/fs/cgroup; do
    mkdir -p "$folder" && mount -t tmpfs none "$folder"
  done
  # Mounted afresh, the hierarchies start at the caller's cgroup, so pods stay within its limits.
  while IFS=: read -r _ controller _; do
    [[ $controller ]] || continue
    mount --mkdir -t cgroup -o "$controller" none "/sys/fs/cgroup/${controller#name=}"
  done <cgroups
  mount --make-rshared /
  ip -batch - <<<"link set lo up
    link add cni0 up type bridge
    address add $address/16 dev cni0
    route add 10.96.0.0/16 dev cni0"

  containerd --config containerd.toml &>containerd.log &
  (cd "$root" && exec .venv/bin/python -m hack.control_plane serve "$state" $address) &
  retry kubectl get --raw /readyz
  local client=(--kubeconfig "$KUBECONFIG")
  kube-scheduler "${client[@]}" --leader-elect=false &>scheduler.log &
  kube-proxy "${client[@]}" --cluster-cidr 10.88.0.0/16 --conntrack-max-per-core 0 --oom-score-adj 0 &>proxy.log &
  kubelet "${client[@]}" --config kubelet.yaml --node-ip $address --root-dir "$state/kubelet" --cert-dir "$state/pki" \
    &>kubelet.log &
  coredns -conf Corefile &>dns.log &
  touch started
  while true; do wait -n || sleep 1; done
}
