# Serves every adapter under pvc://models/adapters on one copy of the base. Ask for a run id as the model: vLLM loads
# that folder on first use, so a new run needs no restart, and a rollback is the earlier id.
apiVersion: apps/v1
kind: Deployment
metadata:
  name: vllm
spec:
  selector:
    matchLabels: {app: vllm}
  template:
    metadata:
      labels: {app: vllm}
    spec:
      securityContext: {runAsNonRoot: true, runAsUser: 2000, runAsGroup: 0, seccompProfile: {type: RuntimeDefault}}
      containers:
        - name: server
          image: vllm/vllm-openai:v0.36.0
          command: [vllm, serve]
          args:
            - HuggingFaceTB/SmolLM2-135M-Instruct  # This must be spelt as in the jobs, or no adapter is found.
            - --enable-lora
            - --max-lora-rank=16
            - --max-loras=4
          env:
            - {name: VLLM_LORA_RESOLVER_CACHE_DIR, value: /models/adapters}
            # This also lets any client load and unload adapters, so keep the Service to clients that you trust.
            - {name: VLLM_ALLOW_RUNTIME_LORA_UPDATING, value: "true"}
            - {name: VLLM_NO_USAGE_STATS, value: "1"}
          ports: [{name: http, containerPort: 8000}]
          readinessProbe: {httpGet: {path: /health, port: http}}
          resources: {requests: {memory: 8Gi}, limits: {nvidia.com/gpu: 1}}
          securityContext: {allowPrivilegeEscalation: false, capabilities: {drop: [ALL]}}
          volumeMounts:
            - {name: models, mountPath: /models, readOnly: true}
            - {name: shm, mountPath: /dev/shm}
      volumes:
        - {name: models, persistentVolumeClaim: {claimName: models}}
        - {name: shm, emptyDir: {medium: Memory}}
---
apiVersion: v1
kind: Service
metadata:
  name: vllm-adapters  # A Service named vllm would set VLLM_PORT in the namespace's pods, and vLLM reads that.
spec:
  selector: {app: vllm}
  ports: [{port: 80, targetPort: http}]
