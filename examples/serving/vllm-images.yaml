# Serves the models `parrot` and `tickets` on one copy of the base, from image volumes. Those need Kubernetes 1.35, or
# the feature gate ImageVolume. To pin a run, write repository@digest, with the digest from status.exported.digests.
apiVersion: apps/v1
kind: Deployment
metadata:
  name: vllm-images
spec:
  selector:
    matchLabels: {app: vllm-images}
  template:
    metadata:
      labels: {app: vllm-images}
    spec:
      imagePullSecrets: [{name: registry}]
      securityContext: {runAsNonRoot: true, runAsUser: 2000, runAsGroup: 0, seccompProfile: {type: RuntimeDefault}}
      containers:
        - name: server
          image: vllm/vllm-openai:v0.36.0
          command: [vllm, serve]
          args:
            - HuggingFaceTB/SmolLM2-135M-Instruct
            - --enable-lora
            - --max-lora-rank=16
            - --max-loras=2
            - --lora-modules
            - parrot=/images/parrot/models
            - tickets=/images/tickets/models
          env: [{name: VLLM_NO_USAGE_STATS, value: "1"}]
          ports: [{name: http, containerPort: 8000}]
          readinessProbe: {httpGet: {path: /health, port: http}}
          resources: {requests: {memory: 8Gi}, limits: {nvidia.com/gpu: 1}}
          securityContext: {allowPrivilegeEscalation: false, capabilities: {drop: [ALL]}}
          volumeMounts:
            - {name: parrot, mountPath: /images/parrot}
            - {name: tickets, mountPath: /images/tickets}
            - {name: shm, mountPath: /dev/shm}
      volumes:
        - {name: parrot, image: {reference: "registry.example.com/parrot:adapter", pullPolicy: Always}}
        - {name: tickets, image: {reference: "registry.example.com/tickets:adapter", pullPolicy: Always}}
        - {name: shm, emptyDir: {medium: Memory}}
---
apiVersion: v1
kind: Service
metadata:
  name: vllm-images
spec:
  selector: {app: vllm-images}
  ports: [{port: 80, targetPort: http}]
