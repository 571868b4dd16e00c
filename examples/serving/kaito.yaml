# Serves the adapter of the job `parrot` with KAITO 0.9 or later, which takes it from the folder /data of the image.
apiVersion: kaito.sh/v1beta1
kind: Workspace
metadata:
  name: parrot
resource:
  instanceType: Standard_NV36ads_A10_v5  # Name a kind of GPU node that your cloud has.
  labelSelector:
    matchLabels: {app: parrot}
inference:
  preset:
    name: HuggingFaceTB/SmolLM2-135M-Instruct
  adapters:
    - source:
        name: parrot
        image: registry.example.com/parrot:kaito
        imagePullSecrets: [registry]
