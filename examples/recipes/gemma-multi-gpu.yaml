# yaml-language-server: $schema=../../crds/finetunejob.schema.json
# Continued pretraining on text that is already tokenized, with a replica on each of four GPUs. It pauses at step 1,000;
# remove pauseAtStep to go on. metrics.jsonl keeps the loss history across the pause.
apiVersion: lorakeet.dev/v1alpha1
kind: FineTuneJob
metadata:
  name: gemma-multi-gpu
spec:
  model:
    uri: hf://google/gemma-2b
    quantization: nf4
    doubleQuantization: false
    dtype: float16
  tokenizer:
    padToken: <eos>
  datasets:
    - uri: s3://data/tokenized  # a save_to_disk folder with input_ids
      trainOn: all
  evaluation:
    datasets:
      - uri: s3://data/tokenized
        split: test
        trainOn: all
  lora:
    rank: 8
    alpha: 32
    dropout: 0.1
    targetModules: [q_proj, k_proj, v_proj, o_proj, gate_proj, up_proj, down_proj]
  training:
    epochs: 1
    batchSize: 32  # over all GPUs: 8 for each
    learningRate: 0.0001
    scheduler: cosine
    warmupSteps: 1000
    maxGradNorm: 0.3
    weightDecay: 0.001
  resources:
    gpus: 4
  runtime:
    strategy: replicate
    attention: sdpa
  checkpoint:
    everySteps: 100
    keep: 10
  pauseAtStep: 1000
  output:
    uri: s3://adapters/gemma-multi-gpu
  pod:
    envFrom: [{secretRef: {name: credentials}}]
