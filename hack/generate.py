"""Writes the CRD, the editor's and the chart's schemas and the field reference. With --check, fails if one is stale."""

import json
import sys
from collections.abc import Iterator
from pathlib import Path

import yaml

from hack.schema import crd, editor_schema, plain_schema
from lorakeet.base import INT32_MAX, Json
from lorakeet.job import RECIPE_FIELDS, Spec
from lorakeet.status import Status

ROOT = Path(__file__).parent.parent
NOTICE = "Generated from api/lorakeet by `make generate`. Do not edit."
VALUES_SCHEMA = "charts/lorakeet/values.schema.json"
# Their fields are documented under another heading, or by Kubernetes.
NOT_EXPANDED = ("evaluation.datasets", "pod.", "conditions", "ledger")


def _type_of(node: Json) -> str:
    if "enum" in node:
        return ", ".join(f"`{value}`" for value in node["enum"])
    if node.get("pattern") == "^auto$":
        return f"integer ≥ {node['minimum']}, ≤ {node['maximum']}, or `auto`"
    if "type" not in node:
        return "quantity"
    if node["type"] == "array":
        kind, _, limits = _type_of(node["items"]).partition(" ")
        return f"list of {kind}s {limits}".strip()
    signs = {"minimum": "≥", "exclusiveMinimum": ">", "maximum": "≤", "exclusiveMaximum": "<"}
    bounds = [f"{sign} {node[key]}" for key, sign in signs.items() if node.get(key, INT32_MAX) < INT32_MAX]
    return " ".join([node["type"], ", ".join(bounds)]).strip()


def _rows(node: Json, path: str) -> Iterator[str]:
    for name, child in node["properties"].items():
        default = f"`{json.dumps(child['default']).replace(chr(34), '')}`" if "default" in child else ""
        if name in node.get("required", []):
            default = "required"
        description = " ".join(child.get("description", "").split())  # A row of a table is one line.
        yield f"| `{path}{name}` | {_type_of(child)} | {default} | {description} |"
        inner = child.get("items", child)
        if "properties" in inner and name != "secretRef" and not f"{path}{name}".startswith(NOT_EXPANDED):
            yield from _rows(inner, f"{path}{name}{'[]' if 'items' in child else ''}.")


def reference() -> str:
    spec = plain_schema(Spec)
    recipe = {name: node for name, node in spec["properties"].items() if name in {*RECIPE_FIELDS, "sweep"}}
    operating = {name: node for name, node in spec["properties"].items() if name not in recipe}
    lines = ["# FineTuneJob reference", "", f"<!-- {NOTICE} -->", ""]
    lines += [
        "`apiVersion: lorakeet.dev/v1alpha1`, `kind: FineTuneJob`, short name `ftj`. For completion in an editor,"
    ]
    lines += ["point it at [`crds/finetunejob.schema.json`](../crds/finetunejob.schema.json)."]
    for title, fields in (("Recipe fields: a change starts a new run", recipe), ("Operating fields", operating)):
        lines += ["", f"## {title}", "", "| `spec.` | Type | Default | Meaning |", "|---|---|---|---|"]
        lines += _rows(spec | {"properties": fields}, "")
    lines += ["", "## Status", "", "| `status.` | Type | Meaning |", "|---|---|---|"]
    for row in _rows(plain_schema(Status), ""):
        cells = row.split(" | ")
        lines.append(" | ".join([*cells[:2], *cells[3:]]))
    return "\n".join(lines) + "\n"


def generated_files() -> dict[str, str]:
    definition = crd()
    # Helm never upgrades a chart's crds/ folder, so the CRD is a template; the policy keeps it, and so every job.
    kept = definition | {"metadata": definition["metadata"] | {"annotations": {"helm.sh/resource-policy": "keep"}}}
    plain, templated = (
        yaml.safe_dump(json.loads(json.dumps(d)), sort_keys=False, width=120) for d in (definition, kept)
    )
    if_wanted, end = "{{- if .Values.crd.install }}", "{{- end }}"
    values = json.loads((ROOT / VALUES_SCHEMA).read_bytes())
    sections = editor_schema()["properties"]["spec"]["properties"]
    # A job's requests and limits hold the same quantities as its `cpu`.
    quantities = {"type": "object", "additionalProperties": sections["resources"]["properties"]["cpu"].copy()}
    del quantities["additionalProperties"]["description"]
    requirements = {"requests": quantities, "limits": quantities}
    resources = {"type": "object", "additionalProperties": False, "properties": requirements}
    values["properties"]["jobDefaults"] = {
        "description": NOTICE,
        "type": "object",
        "additionalProperties": False,
        "properties": {name: sections[name] for name in ("pod", "helperPods")} | {"resources": resources},
    }
    return {
        VALUES_SCHEMA: json.dumps(values, indent=2) + "\n",
        "crds/finetunejobs.yaml": f"# {NOTICE}\n{plain}",
        "crds/finetunejob.schema.json": json.dumps(editor_schema(), indent=2) + "\n",
        "charts/lorakeet/templates/crd.yaml": f"{if_wanted}\n# {NOTICE}\n{templated}{end}\n",
        "docs/reference.md": reference(),
    }


def main() -> None:
    for name, content in generated_files().items():
        path = ROOT / name
        if "--check" not in sys.argv:
            path.write_text(content, encoding="utf-8")
        elif path.read_text(encoding="utf-8") != content:
            sys.exit(f"{name} does not match api/lorakeet: run `make generate`")


if __name__ == "__main__":
    main()
