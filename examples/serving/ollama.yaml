# Serves the GGUF file of the job `parrot` on a CPU. After a new run: kubectl rollout restart deployment/ollama
apiVersion: apps/v1
kind: Deployment
metadata:
  name: ollama
spec:
  selector:
    matchLabels: {app: ollama}
  template:
    metadata:
      labels: {app: ollama}
    spec:
      securityContext: {runAsNonRoot: true, runAsUser: 65532, seccompProfile: {type: RuntimeDefault}}
      containers:
        - name: server
          image: ollama/ollama:0.24.0
          args: [serve]
          env:
            - {name: HOME, value: /ollama}
            - {name: OLLAMA_HOST, value: "0.0.0.0:11434"}
            - {name: OLLAMA_NO_CLOUD, value: "1"}
          lifecycle:
            postStart:
              exec:
                # Ollama serves only what it has copied into its own store, through its running server.
                command:
                  - sh
                  - -c
                  - until ollama list; do sleep 1; done; ollama create parrot --file /models/gguf/parrot/Modelfile
          ports: [{name: http, containerPort: 11434}]
          readinessProbe: {exec: {command: [ollama, show, parrot]}, timeoutSeconds: 10}
          resources: {requests: {cpu: 2, memory: 1Gi}}
          securityContext: {allowPrivilegeEscalation: false, capabilities: {drop: [ALL]}}
          volumeMounts:
            - {name: models, mountPath: /models, readOnly: true}
            - {name: store, mountPath: /ollama}
      volumes:
        - {name: models, persistentVolumeClaim: {claimName: models}}
        - {name: store, emptyDir: {}}
---
apiVersion: v1
kind: Service
metadata:
  name: ollama
spec:
  selector: {app: ollama}
  ports: [{port: 80, targetPort: http}]
