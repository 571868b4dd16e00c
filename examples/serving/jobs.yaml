# Two adapters of one base, published for the servers in this folder. Put examples/data in the claim `data`, and
# replace registry.example.com, or remove the oci:// targets and serve from the claim `models`.
apiVersion: lorakeet.dev/v1alpha1
kind: FineTuneJob
metadata:
  name: parrot
spec:
  model:
    uri: hf://HuggingFaceTB/SmolLM2-135M-Instruct
  datasets:
    - uri: pvc://data/parrots.jsonl
  training: {epochs: 2, batchSize: 4, learningRate: 0.001}
  resources:
    gpus: 0
  output:
    uri: pvc://models/runs/parrot
    publish:
      - {uri: "pvc://models/adapters", versioned: true}  # vllm.yaml
      - {uri: "pvc://models/gguf/parrot", content: gguf}  # llama-cpp.yaml and ollama.yaml
      - uri: oci://registry.example.com/parrot:adapter  # vllm-images.yaml
        secretRef: &login {name: registry}  # This Secret is of the type kubernetes.io/dockerconfigjson.
      - {uri: "oci://registry.example.com/parrot:merged", content: merged, secretRef: *login}  # kserve.yaml
      - {uri: "oci://registry.example.com/parrot:kaito", path: /data, secretRef: *login}  # kaito.yaml
---
apiVersion: lorakeet.dev/v1alpha1
kind: FineTuneJob
metadata:
  name: tickets
spec:
  model:
    uri: hf://HuggingFaceTB/SmolLM2-135M-Instruct
  datasets:
    - uri: pvc://data/tickets.jsonl
      template: {prompt: "{{ ticket }}", completion: "{{ team }}"}
  lora: {rank: 8}
  training: {batchSize: 4, learningRate: 0.001}
  resources:
    gpus: 0
  output:
    uri: pvc://models/runs/tickets
    publish:
      - {uri: "pvc://models/adapters", versioned: true}  # vllm.yaml
      - {uri: "oci://registry.example.com/tickets:adapter", secretRef: {name: registry}}  # vllm-images.yaml
---
apiVersion: v1
kind: PersistentVolumeClaim
metadata:
  name: models
spec:
  accessModes: [ReadWriteMany]
  resources: {requests: {storage: 5Gi}}
