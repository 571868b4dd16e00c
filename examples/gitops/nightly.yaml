# Checks the FineTuneJob support-bot every night, and so trains it again when its data has changed.
apiVersion: batch/v1
kind: CronJob
metadata:
  name: retrain-support-bot
spec:
  schedule: "0 2 * * *"
  jobTemplate:
    spec:
      template:
        spec:
          serviceAccountName: retrain-support-bot
          restartPolicy: OnFailure
          securityContext: {runAsNonRoot: true, runAsUser: 65532, seccompProfile: {type: RuntimeDefault}}
          containers:
            - name: request
              image: registry.example.com/kubectl:v1.34.0  # any image with kubectl
              # The pod's name is new each night, and needs no shell.
              command: [kubectl, annotate, --overwrite, ftj/support-bot, "lorakeet.dev/requestedAt=$(POD)"]
              env: [{name: POD, valueFrom: {fieldRef: {fieldPath: metadata.name}}}]
              securityContext: {allowPrivilegeEscalation: false, capabilities: {drop: [ALL]}}
---
apiVersion: v1
kind: ServiceAccount
metadata:
  name: retrain-support-bot
---
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata:
  name: retrain-support-bot
rules:
  - {apiGroups: [lorakeet.dev], resources: [finetunejobs], resourceNames: [support-bot], verbs: [get, patch]}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata:
  name: retrain-support-bot
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: Role, name: retrain-support-bot}
subjects: [{kind: ServiceAccount, name: retrain-support-bot}]
