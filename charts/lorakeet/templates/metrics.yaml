{{- if dig "metrics" "enabled" false .Values.AsMap }}
{{- $monitor := .Values.metrics.serviceMonitor | default dict }}
{{- $dashboard := .Values.metrics.dashboard | default dict }}
apiVersion: v1
kind: Service
metadata:
  name: {{ include "lorakeet.name" . | replace "." "-" }}-metrics
  namespace: {{ .Release.Namespace | quote }}
  labels: {{- include "lorakeet.labels" . | nindent 4 }}
spec:
  clusterIP: None
  selector: {{- include "lorakeet.selector" . | nindent 4 }}
  ports:
    - {name: metrics, port: 9090, targetPort: metrics}
{{- if $monitor.enabled }}
---
apiVersion: monitoring.coreos.com/v1
kind: ServiceMonitor
metadata:
  name: {{ include "lorakeet.name" . }}
  namespace: {{ .Release.Namespace | quote }}
  labels: {{- merge (include "lorakeet.labels" . | fromYaml) ($monitor.labels | default dict) | toYaml | nindent 4 }}
spec:
  selector:
    matchLabels: {{- include "lorakeet.selector" . | nindent 6 }}
  endpoints:
    - port: metrics
      interval: {{ $monitor.interval | default "30s" | quote }}
      # Or each job's namespace would be replaced by the operator's.
      honorLabels: true
{{- end }}
{{- if $dashboard.enabled }}
---
apiVersion: v1
kind: ConfigMap
metadata:
  name: {{ include "lorakeet.name" . }}-dashboard
  namespace: {{ .Release.Namespace | quote }}
  labels: {{- merge (include "lorakeet.labels" . | fromYaml) ($dashboard.labels | default dict) | toYaml | nindent 4 }}
data:
  lorakeet.json: {{ .Files.Get "dashboard.yaml" | fromYaml | toJson | quote }}
{{- end }}
{{- end }}
