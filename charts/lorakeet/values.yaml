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
