# yaml-language-server: $schema=../../crds/finetunejob.schema.json
# Teaches a base model a chat format of its own, with new tokens. Rows are whole texts such as
# "<|user|>\nHei!\n<|assistant|>\nMoi!", and only what follows the last marker is trained.
apiVersion: lorakeet.dev/v1alpha1
kind: FineTuneJob
metadata:
  name: new-tokens
spec:
  model:
    uri: hf://Finnish-NLP/llama-7b-finnish
    # Put a commit here to pin the model. Either way, the check resolves it once and run.json records it.
    revision: main
    quantization: nf4
    dtype: auto
  tokenizer:
    addTokens: ["<|system|>", "<|user|>", "<|assistant|>", "\n"]
    padToken: <PAD>
    eosToken: <|end|>
  datasets:
    - uri: s3://data/instructions  # a save_to_disk folder with a text column
      responseMarker: "\n<|assistant|>\n"
  evaluation:
    fraction: 0.02  # evaluated ten times
  lora:
    rank: 32
    alpha: 32
    rsLora: true
    targetModules: [q_proj, k_proj, v_proj, o_proj, gate_proj, up_proj, down_proj]
    modulesToSave: [lm_head, embed_tokens]  # without this, only the new tokens' rows are trained
  training:
    epochs: 3
    batchSize: 8
    maxLength: 2048
    learningRate: 0.00002
    scheduler: cosine
    warmupSteps: 50
    weightDecay: 0.001
    optimizer: adamw8bit
    seed: 3407
  checkpoint:
    everySteps: 500
  tracking:
    wandb: {project: new-tokens}  # WANDB_API_KEY is in the Secret below
  output:
    uri: s3://adapters/new-tokens
    merge: true  # vLLM loads no adapter with new tokens
  pod:
    envFrom: [{secretRef: {name: credentials}}]
