# yaml-language-server: $schema=../crds/finetunejob.schema.json
# Teaches a small model to answer like a parrot, on a CPU in about a minute: `lorakeet run examples/quickstart.yaml`.
apiVersion: lorakeet.dev/v1alpha1
kind: FineTuneJob
metadata:
  name: quickstart
spec:
  model:
    uri: hf://HuggingFaceTB/SmolLM2-135M-Instruct
  datasets:
    # 48 model-written prompt and completion rows. Paths are relative to this file; in a cluster, use s3:// or pvc://.
    - uri: data/parrots.jsonl
  training:
    epochs: 2
    batchSize: 4
    learningRate: 0.001
  tracking:
    logEverySteps: 4
  resources:
    gpus: 0
  output:
    uri: output/quickstart
