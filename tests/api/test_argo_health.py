from pathlib import Path

import pytest
import yaml
from lupa.lua51 import LuaRuntime  # the version that Argo CD embeds

from lorakeet import Status
from lorakeet.status import utc_now

(SCRIPT,) = yaml.safe_load((Path(__file__).parents[2] / "examples/gitops/argocd-cm.yaml").read_text())["data"].values()


def health(phase, **metadata):
    status = Status(observed_generation=1) if phase else Status()
    if phase:
        status.enter(phase, "Reason", "message", utc_now())
    lua = LuaRuntime()
    lua.globals().obj = lua.table_from(
        {"metadata": {"generation": 1} | metadata, "status": status.dump()}, recursive=True
    )
    return dict(lua.execute(SCRIPT))


@pytest.mark.parametrize(
    ("phase", "expected"),
    [
        *((phase, "Progressing") for phase in ("Checking", "Pending", "Running", "Exporting")),
        ("Suspended", "Suspended"),
        ("Succeeded", "Healthy"),
        ("Failed", "Degraded"),
    ],
)
def test_each_phase(phase, expected):
    assert health(phase) == {"status": expected, "message": "Reason: message"}


def test_a_status_that_is_not_about_the_current_request_is_not_trusted():
    rerun = {"lorakeet.dev/requestedAt": "today"}
    for result in (health(None), health("Succeeded", generation=2), health("Failed", annotations=rerun)):
        assert result["status"] == "Progressing"
