apiVersion: kubelet.config.k8s.io/v1beta1
kind: KubeletConfiguration
containerRuntimeEndpoint: unix:///run/containerd/containerd.sock
podLogsDir: /var/tmp/lorakeet-cluster/pods
volumePluginDir: /var/tmp/lorakeet-cluster/plugins
clusterDomain: cluster.local
clusterDNS: [10.88.0.1]
resolvConf: ""
# Nothing outside the node's network namespace can reach it.
authentication:
  anonymous: {enabled: true}
  webhook: {enabled: false}
authorization: {mode: AlwaysAllow}
# The host is not the kubelet's own: its disk may be nearly full, and some kernel settings are out of reach.
featureGates: {KubeletInUserNamespace: true}
failSwapOn: false
oomScoreAdj: 0
imageGCHighThresholdPercent: 100
evictionHard: {imagefs.available: 1%, nodefs.available: 1%}
