# yaml-language-server: $schema=../../crds/finetunejob.schema.json
# Llama 4 Maverick (400B parameters) on one GPU. In 8 bits its layers take about 372 GiB: what the GPU cannot hold waits in
# host memory, and the rest on disk. The vision tower is not used or trained.
apiVersion: lorakeet.dev/v1alpha1
kind: FineTuneJob
metadata:
  name: llama4-offload
spec:
  model:
    uri: hf://meta-llama/Llama-4-Maverick-17B-128E-Instruct
    quantization: int8
    dtype: bfloat16
    trustRemoteCode: true  # optional: transformers has this architecture built in
  tokenizer:
    padToken: "[PAD]"
  datasets:
    - uri: s3://data/conversations.json
  lora:
    rank: 16
    alpha: 32
    dropout: 0.05
    targetModules: [q_proj, v_proj]
  training:
    epochs: 1
    batchSize: 16
    learningRate: 0.0002
    scheduler: cosine
    warmupRatio: 0.03
    maxGradNorm: 0.3
  runtime:
    offload: disk
    maxMemory: {gpu: 50Gi, cpu: 200Gi}
  checkpoint:
    everySteps: 500
  output:
    uri: s3://adapters/llama4-offload
  pod:
    # The model is gated: the Secret holds HF_TOKEN as well as the S3 keys.
    envFrom: [{secretRef: {name: credentials}}]
    # The 800 GB download and the offloaded layers go to /tmp.
    volumeMounts: [{name: scratch, mountPath: /tmp}]
    volumes:
      - name: scratch
        ephemeral:
          volumeClaimTemplate:
            spec:
              accessModes: [ReadWriteOnce]
              resources: {requests: {storage: 1200Gi}}
