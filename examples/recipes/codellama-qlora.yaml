# yaml-language-server: $schema=../../crds/finetunejob.schema.json
# QLoRA on prompt and completion rows, with the loss on the completion alone. An interrupted run resumes by itself.
apiVersion: lorakeet.dev/v1alpha1
kind: FineTuneJob
metadata:
  name: codellama-qlora
spec:
  model:
    uri: hf://codellama/CodeLlama-7b-Instruct-hf
    quantization: nf4
    doubleQuantization: true
    dtype: bfloat16
  tokenizer:
    padToken: </s>  # EOS is still trained: targets are chosen by position, not by id
  datasets:
    - uri: s3://data/code.jsonl
      limit: 100000
      chat: never
      maxPromptLength: 1024
      maxCompletionLength: 512
  lora:
    rank: 64
    alpha: 16
    dropout: 0.1
    targetModules: [q_proj, v_proj]
  training:
    epochs: 3
    batchSize: 256  # no accumulation setting: a step is cut to fit the GPU
    learningRate: 0.0002
    scheduler: cosine
    warmupRatio: 0.03
  checkpoint:
    everySteps: 500
    keep: 2
  tracking:
    wandb: {project: codellama-qlora}  # WANDB_API_KEY is in the Secret below
  output:
    uri: s3://adapters/codellama-qlora
  pod:
    envFrom: [{secretRef: {name: credentials}}]
    nodeSelector: {nvidia.com/gpu.product: NVIDIA-H200}
