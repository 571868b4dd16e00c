# Serves the GGUF file of the job `parrot` on a CPU. After a new run: kubectl rollout restart deployment/llama-cpp
apiVersion: apps/v1
kind: Deployment
metadata:
  name: llama-cpp
spec:
  selector:
    matchLabels: {app: llama-cpp}
  template:
    metadata:
      labels: {app: llama-cpp}
    spec:
      securityContext: {runAsNonRoot: true, runAsUser: 65532, seccompProfile: {type: RuntimeDefault}}
      containers:
        - name: server
          image: registry.example.com/ggml-org/llama.cpp:server  # Name the registry that you get llama.cpp's image from.
          args: [--model, /models/gguf/parrot/parrot.gguf, --alias, parrot, --jinja, --host, 0.0.0.0, --port, "8080"]
          ports: [{name: http, containerPort: 8080}]
          readinessProbe: {httpGet: {path: /health, port: http}}
          resources: {requests: {cpu: 2, memory: 1Gi}}
          securityContext: {allowPrivilegeEscalation: false, capabilities: {drop: [ALL]}}
          volumeMounts: [{name: models, mountPath: /models, readOnly: true}]
      volumes: [{name: models, persistentVolumeClaim: {claimName: models}}]
---
apiVersion: v1
kind: Service
metadata:
  name: llama-cpp
spec:
  selector: {app: llama-cpp}
  ports: [{port: 80, targetPort: http}]
