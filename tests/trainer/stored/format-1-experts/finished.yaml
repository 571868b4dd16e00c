apiVersion: lorakeet.dev/v1alpha1
kind: FineTuneJob
metadata:
  name: job
spec:
  model:
    uri: model
    dtype: float32
  datasets:
  - uri: rows.jsonl
  output:
    uri: finished
  lora:
    rank: 2
  training:
    maxSteps: 5
    batchSize: 2
    learningRate: 0.01
  evaluation:
    fraction: 0.25
    everySteps: 2
    keepBest: true
