# Teaches Argo CD a FineTuneJob's health: kubectl -n argocd patch configmap argocd-cm --patch-file argocd-cm.yaml
data:
  resource.customizations.health.lorakeet.dev_FineTuneJob: |
    local status = obj.status or {}
    local requested = (obj.metadata.annotations or {})["lorakeet.dev/requestedAt"]
    if status.observedGeneration ~= obj.metadata.generation or status.lastHandledRequestedAt ~= requested then
      return {status = "Progressing", message = "Waiting for the operator"}
    end
    local health = {Succeeded = "Healthy", Failed = "Degraded", Suspended = "Suspended"}
    local result = {status = health[status.phase] or "Progressing", message = ""}
    for _, condition in ipairs(status.conditions or {}) do
      if condition.type == "Ready" then
        result.message = condition.reason .. ": " .. condition.message
      end
    end
    return result
