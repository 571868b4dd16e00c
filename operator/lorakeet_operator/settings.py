"""The operator's own configuration, which the chart passes as JSON in one environment variable."""

from pydantic import Field

from lorakeet.base import Json, Model

SETTINGS_VARIABLE = "LORAKEET_SETTINGS"


class Settings(Model):
    gpu_image: str
    cpu_image: str
    image_pull_policy: str = "IfNotPresent"
    image_pull_secrets: list[Json] = Field(default=[])
    namespaces: list[str] = Field(default=[])  # none means all
    health_host: str = "127.0.0.1"
    health_port: int = 8080
    audit_seconds: float = 60
