# yaml-language-server: $schema=../../crds/finetunejob.schema.json
# 8-bit LoRA on rows that a template turns into Llama 2's instruction format, with the loss on the whole text.
apiVersion: lorakeet.dev/v1alpha1
kind: FineTuneJob
metadata:
  name: llama2-int8
spec:
  model:
    uri: hf://meta-llama/Llama-2-7b-hf
    quantization: int8
    dtype: bfloat16
  tokenizer:
    padToken: "[PAD]"
  datasets:
    - uri: s3://data/pairs.json
      jsonKey: training_pairs
      template:
        text: "<s>[INST] {{ input }} [/INST] {{ output }}</s>"  # BOS and EOS are not doubled
      onTooLong: truncate
  lora:
    rank: 16
    alpha: 32
    dropout: 0.05
    targetModules: [q_proj, k_proj, v_proj, o_proj]
  training:
    epochs: 3
    batchSize: 32
    maxLength: 2048
    learningRate: 0.00002
    scheduler: linear
    warmupSteps: 100
    weightDecay: 0.01
  runtime:
    attention: flash
  checkpoint:
    everySteps: 100
    keep: 3
  output:
    uri: s3://adapters/llama2-int8
  pod:
    envFrom: [{secretRef: {name: credentials}}]
    nodeSelector: {nvidia.com/gpu.product: NVIDIA-A100-SXM4-80GB}
