import os
from importlib.util import find_spec

import pytest

# No test may reach a real cloud, or ask a metadata service for credentials.
for name in [name for name in os.environ if name.startswith(("AWS_", "GOOGLE_", "AZURE_", "WANDB_", "MLFLOW_"))]:
    del os.environ[name]
os.environ.update(
    AWS_METADATA_ENDPOINT="http://127.0.0.1:9",
    AWS_EC2_METADATA_DISABLED="true",
    AZURE_MSI_ENDPOINT="http://127.0.0.1:9",
    GCE_METADATA_HOST="127.0.0.1:9",
    GCE_METADATA_IP="127.0.0.1:9",
    WANDB_MODE="offline",
    WANDB_BASE_URL="http://127.0.0.1:9",
    WANDB_ERROR_REPORTING="false",
    MLFLOW_DISABLE_TELEMETRY="true",
    HF_HUB_DISABLE_XET="1",
    HF_HUB_DISABLE_TELEMETRY="1",
    HF_HUB_DISABLE_PROGRESS_BARS="1",
    HF_UPDATE_DOWNLOAD_COUNTS="0",
    LORAKEET_NO_FALLBACK="1",  # Falling back to a slow path would hide a bug in the fast one.
    OMP_NUM_THREADS="1",  # tiny models gain nothing from threads, and the tests run in several processes
)

if find_spec("hypothesis"):  # the GPU tests run without it
    from hypothesis import HealthCheck, settings

    unhurried = {"deadline": None, "suppress_health_check": list(HealthCheck)}
    settings.register_profile("seeded", derandomize=True, database=None, max_examples=60, **unhurried)
    settings.load_profile("seeded")

pytest_plugins = ["tests.support.servers", "tests.support.clouds"]


@pytest.fixture(scope="session")
def models(tmp_path_factory):
    """`models("llama")` is the folder of a tiny model of that architecture."""
    from tests.support.models import Models

    return Models(tmp_path_factory.mktemp("models"))


@pytest.fixture
def project(tmp_path, models):
    from tests.support.project import Project

    return Project(tmp_path, models)


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    """The tests that need the control plane share one process, which mostly waits."""
    for item in items:
        if "api_server" in item.fixturenames:
            item.add_marker(pytest.mark.xdist_group("control plane"))
