image:
  # Where you pushed the images. They are <registry>/lorakeet-operator:<tag>, <registry>/lorakeet-trainer:<tag>
  # and <registry>/lorakeet-trainer:<tag>-cpu.
  registry: localhost
  # The chart's appVersion when empty.
  tag: ""
  # Whole references, such as digests, that replace the three above.
  operator: ""
  trainer: ""
  cpuTrainer: ""
  pullPolicy: IfNotPresent
  # For the operator and for every job's pods, so each job's namespace needs these Secrets too.
  pullSecrets: []

# The namespaces to watch, with a Role in each. When empty, all are watched, with a ClusterRole.
watchNamespaces: []

crd:
  # Switch off where someone else applies crds/finetunejobs.yaml, as for a second release.
  install: true

rbac:
  # Lets the built-in view, edit and admin roles cover FineTuneJobs. Not done with watchNamespaces.
  aggregate: true

# For every job, under its own settings. They apply from a job's next attempt, and replace no running pod.
jobDefaults:
  # As spec.pod. Lists and labels are joined with the job's; where both set the same thing, the job wins.
  pod: {}
  # As spec.helperPods.
  helperPods: {}

modelCache:
  # A claim that keeps downloaded models for all jobs. Each namespace with jobs needs one of this name, and it must be
  # ReadWriteMany where there are several nodes.
  claimName: ""

metrics:
  # Serves /metrics on port 9090, behind a Service.
  enabled: true
  serviceMonitor:
    # Needs the Prometheus Operator's CRDs.
    enabled: false
    interval: 30s
    labels: {}
  dashboard:
    # A ConfigMap for Grafana's dashboard sidecar.
    enabled: false
    labels: {grafana_dashboard: "1"}

resources:
  requests: {cpu: 50m, memory: 192Mi}
  limits: {memory: 512Mi}

# For the operator's pod.
nodeSelector: {}
tolerations: []
affinity: {}
priorityClassName: ""
podLabels: {}
podAnnotations: {}
podSecurityContext:
  runAsNonRoot: true
  seccompProfile: {type: RuntimeDefault}
