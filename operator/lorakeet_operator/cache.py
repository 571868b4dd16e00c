"""What the watches have shown, grouped by FineTuneJob."""

from dataclasses import dataclass, field

from lorakeet.base import Json
from lorakeet.job import PLURAL
from lorakeet.reports import Report
from lorakeet_operator.manifests import UID_LABEL

WATCHED = (PLURAL, "jobs", "pods")


@dataclass
class Family:
    """A FineTuneJob with its Jobs and pods, each by its uid."""

    objects: dict[str, dict[str, Json]] = field(default_factory=lambda: {plural: {} for plural in WATCHED})
    reports: dict[str, Report] = field(default_factory=dict)
    warnings: dict[str, Json] = field(default_factory=dict)


def family_uid(plural: str, resource: Json) -> str:
    metadata = resource["metadata"]
    return metadata["uid"] if plural == PLURAL else metadata["labels"][UID_LABEL]


def trimmed(plural: str, resource: Json) -> Json:
    """Without what no decision reads, which is most of a Job or pod."""
    metadata = {key: value for key, value in resource["metadata"].items() if key != "managedFields"}
    if plural == PLURAL:
        return resource | {"metadata": metadata}
    spec = {key: value for key, value in resource["spec"].items() if key in ("suspend", "parallelism")}
    return {"metadata": metadata, "spec": spec, "status": resource.get("status", {})}


class Cache:
    def __init__(self) -> None:
        self.families: dict[str, Family] = {}

    def put(self, plural: str, resource: Json) -> Family:
        family = self.families.setdefault(family_uid(plural, resource), Family())
        family.objects[plural][resource["metadata"]["uid"]] = trimmed(plural, resource)
        return family

    def remove(self, plural: str, resource: Json) -> None:
        owner, uid = family_uid(plural, resource), resource["metadata"]["uid"]
        if family := self.families.get(owner):
            for held in (family.objects[plural], family.reports, family.warnings):
                held.pop(uid, None)
            if not any(family.objects.values()):
                del self.families[owner]

    def all(self, plural: str) -> dict[str, Json]:
        return {uid: item for family in self.families.values() for uid, item in family.objects[plural].items()}
