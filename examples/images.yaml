# yaml-language-server: $schema=../crds/finetunejob.schema.json
# Teaches a small vision model a code word for each shape. Every row has the same prompt, so only its picture tells.
# Draw the pictures first, with `python examples/data/draw_shapes.py`.
apiVersion: lorakeet.dev/v1alpha1
kind: FineTuneJob
metadata:
  name: images
spec:
  model:
    uri: hf://HuggingFaceTB/SmolVLM-256M-Instruct
  datasets:
    - uri: data/shapes/train.jsonl
      images: &one-tile
        maxPixels: 262144  # One tile of 512×512. Without this, SmolVLM enlarges each picture to 17 tiles.
  evaluation:
    datasets:
      - uri: data/shapes/held-out.jsonl
        images: *one-tile
    everySteps: 30
  training:
    epochs: 5
    batchSize: 2
    learningRate: 0.0005
  scoring:
    graders:
      - {name: accuracy, type: exactMatch}
    maxNewTokens: 8
    gate:
      - {grader: accuracy, atLeast: 0.75}
  resources:
    gpus: 0
  output:
    uri: output/images
