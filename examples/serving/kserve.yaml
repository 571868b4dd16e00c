# Serves the merged model of the job `parrot`. It needs KServe 0.20 with enableOciModelSupport, and image volumes.
# KServe's plain oci:// runs a shell from the image, which has none.
apiVersion: serving.kserve.io/v1beta1
kind: InferenceService
metadata:
  name: parrot
spec:
  predictor:
    imagePullSecrets: [{name: registry}]
    model:
      modelFormat: {name: huggingface}
      storageUri: oci+native://registry.example.com/parrot:merged
      resources:
        requests: {cpu: "1", memory: 8Gi, nvidia.com/gpu: "1"}
        limits: {cpu: "2", memory: 8Gi, nvidia.com/gpu: "1"}
