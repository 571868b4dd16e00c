{{- $image := .Values.image }}
{{- $tag := $image.tag | default .Chart.AppVersion }}
{{- /* With `helm upgrade --reuse-values`, values that are newer than the release are absent. */}}
{{- $metrics := dig "metrics" "enabled" false .Values.AsMap }}
{{- $settings := dict
  "gpuImage" ($image.trainer | default (printf "%s/lorakeet-trainer:%s" $image.registry $tag))
  "cpuImage" ($image.cpuTrainer | default (printf "%s/lorakeet-trainer:%s-cpu" $image.registry $tag))
  "imagePullPolicy" $image.pullPolicy
  "imagePullSecrets" $image.pullSecrets
  "namespaces" .Values.watchNamespaces
  "jobDefaults" (.Values.jobDefaults | default dict)
  "modelCacheClaim" (dig "modelCache" "claimName" "" .Values.AsMap)
  "healthHost" "0.0.0.0"
  "metricsPort" (ternary 9090 nil $metrics)
}}
apiVersion: apps/v1
kind: Deployment
metadata:
  name: {{ include "lorakeet.name" . }}
  namespace: {{ .Release.Namespace | quote }}
  labels: {{- include "lorakeet.labels" . | nindent 4 }}
spec:
  # Jobs run on without the operator, so one is enough.
  replicas: 1
  strategy: {type: Recreate}
  selector:
    matchLabels: {{- include "lorakeet.selector" . | nindent 6 }}
  template:
    metadata:
      labels: {{- merge (include "lorakeet.labels" . | fromYaml) .Values.podLabels | toYaml | nindent 8 }}
      annotations: {{ toJson .Values.podAnnotations }}
    spec:
      serviceAccountName: {{ include "lorakeet.name" . }}
      securityContext: {{ toJson .Values.podSecurityContext }}
      imagePullSecrets: {{ toJson $image.pullSecrets }}
      nodeSelector: {{ toJson .Values.nodeSelector }}
      tolerations: {{ toJson .Values.tolerations }}
      affinity: {{ toJson .Values.affinity }}
      {{- with .Values.priorityClassName }}
      priorityClassName: {{ quote . }}
      {{- end }}
      containers:
        - name: operator
          image: {{ $image.operator | default (printf "%s/lorakeet-operator:%s" $image.registry $tag) | quote }}
          imagePullPolicy: {{ $image.pullPolicy }}
          env:
            - name: LORAKEET_SETTINGS
              value: {{ toJson $settings | quote }}
          ports:
            - {name: health, containerPort: 8080}
            {{- if $metrics }}
            - {name: metrics, containerPort: 9090}
            {{- end }}
          startupProbe:
            httpGet: {path: /healthz, port: health}
            periodSeconds: 2
            failureThreshold: 60
          readinessProbe:
            httpGet: {path: /healthz, port: health}
            timeoutSeconds: 5
          livenessProbe:
            httpGet: {path: /healthz, port: health}
            periodSeconds: 20
            timeoutSeconds: 10
          resources: {{ toJson .Values.resources }}
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: {drop: [ALL]}
