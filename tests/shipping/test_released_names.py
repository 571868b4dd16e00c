"""Every public Python name that has been released can still be imported from its module."""

import dataclasses
import importlib
from pathlib import Path

import pytest
import yaml

RELEASED = yaml.safe_load((Path(__file__).parent / "released_names.yaml").read_text())


def has(module, dotted):
    name, _, member = dotted.partition(".")
    if not hasattr(module, name):
        return False
    found = getattr(module, name)
    # A field without a default is no attribute of its class.
    fields = [field.name for field in dataclasses.fields(found)] if dataclasses.is_dataclass(found) else []
    return not member or hasattr(found, member) or member in [*fields, *getattr(found, "model_fields", ())]


@pytest.mark.parametrize("path", RELEASED)
def test_a_module_has_all_its_released_names(path):
    module = importlib.import_module(path)
    assert [name for name in RELEASED[path].split() if not has(module, name)] == []
