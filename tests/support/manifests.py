def merged(base, changes):
    """Mappings merge; anything else replaces."""
    if isinstance(base, dict) and isinstance(changes, dict):
        return base | {key: merged(base.get(key), value) for key, value in changes.items()}
    return changes


def manifest(name="job", **spec):
    smallest = {"model": {"uri": "hf://org/model"}, "datasets": [{"uri": "s3://data/rows.jsonl"}]}
    return {
        "apiVersion": "lorakeet.dev/v1alpha1",
        "kind": "FineTuneJob",
        "metadata": {"name": name},
        "spec": merged(smallest | {"output": {"uri": "s3://adapters/out"}}, spec),
    }
