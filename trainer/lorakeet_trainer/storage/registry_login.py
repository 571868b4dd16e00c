"""This module finds the password and the certificate authority for a registry, in a Secret or in Docker's own file."""

import base64
import json
import os
import re
import ssl
from dataclasses import dataclass, field
from fnmatch import fnmatchcase
from pathlib import Path

import oras.defaults

from lorakeet.errors import Failure, Reason
from lorakeet.uris import SecretRef
from lorakeet_trainer.storage.credentials import variables_of

CONFIG_KEY = ".dockerconfigjson"
AUTHORITY_KEY = "ca.crt"
_DOCKER = oras.defaults.registry
_DOCKER_API = _DOCKER.default_v2_registry["host"]


@dataclass(frozen=True)
class Login:
    """A login is what is known of how to reach one repository."""

    source: str
    """This names where the credentials were looked for."""
    user: str | None = None
    password: str = field(default="", repr=False)
    helper: tuple[Path, str] | None = None
    """This file names a program that may have the password, which it would know by this name of the registry."""


def api_host(registry: str) -> str:
    """Returns the host that serves a registry's API. Only Docker's own has several names."""
    return _DOCKER_API if registry.lower() in (_DOCKER.index_name, _DOCKER.index_hostname) else registry.lower()


def tls_context(secret: SecretRef | None) -> ssl.SSLContext:
    """Returns the usual authorities, with the Secret's own."""
    context = ssl.create_default_context()
    if secret and (authority := variables_of(secret).get(AUTHORITY_KEY)):
        try:
            context.load_verify_locations(cadata=authority)
        except (ssl.SSLError, TypeError):
            problem = f"{AUTHORITY_KEY} in the Secret {secret.name} is not a certificate"
            raise Failure(Reason.OUTPUT_NOT_WRITABLE, f"{problem}; give it in PEM form") from None
    return context


def login_for(registry: str, repository: str, secret: SecretRef | None) -> Login:
    """Returns the Secret's login for a repository, or else that of the pod's environment or of `docker login`."""
    if secret and (variables := variables_of(secret)):
        return _parsed(variables.get(CONFIG_KEY, "{}"), f"the Secret {secret.name}", registry, repository)
    if text := os.environ.get(CONFIG_KEY):
        return _parsed(text, f"{CONFIG_KEY} in the environment", registry, repository)
    path = Path(os.environ.get("DOCKER_CONFIG") or Path.home() / ".docker", "config.json")
    text = path.read_text(encoding="utf-8-sig", errors="replace") if path.is_file() else "{}"
    return _parsed(text, str(path), registry, repository, path)


def _parsed(text: str, source: str, registry: str, repository: str, path: Path | None = None) -> Login:
    try:
        config = json.loads(text)
        entries = config.get("auths") or {}
        helpers = config.get("credHelpers") or {}
        fits = {key: fit for key in (*helpers, *entries) if (fit := _fit(key, registry, repository))}
        server = max(fits, key=fits.__getitem__, default=registry)
        entry = entries.get(server, {})
        if entry.get("auth"):
            user, password = base64.b64decode(entry["auth"]).decode().split(":", 1)
            return Login(source, user, password.rstrip("\r\n"))  # `echo | base64` adds a line break.
        if entry.get("username"):
            return Login(source, entry["username"], entry["password"])
        return Login(source, helper=(path, server) if path and (helpers or config.get("credsStore")) else None)
    except (ValueError, LookupError, TypeError, AttributeError):
        fix = "make it with `kubectl create secret docker-registry` or `docker login`"
        raise Failure(Reason.OUTPUT_NOT_WRITABLE, f"{source} holds no valid Docker configuration; {fix}") from None


def _fit(key: str, registry: str, repository: str) -> tuple[int, bool] | None:
    """Says how closely an entry's key names a repository, if it does.

    As for the kubelet, a key may have a scheme, a path, and `*` in each part of its host's name.
    """
    host, _, path = re.sub(r"^https?://", "", key.strip(), flags=re.IGNORECASE).partition("/")
    path = re.sub(r"^v[12](/|$)", "", path).strip("/")
    patterns, parts = (re.split("([.:])", api_host(name)) for name in (host, registry))
    if len(patterns) != len(parts) or not all(map(fnmatchcase, parts, patterns)):
        return None
    return (len(path), "*" not in host) if not path or f"{repository}/".startswith(f"{path}/") else None
