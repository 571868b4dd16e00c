"""A stand-in for the parts of the Hub's HTTP API that downloads use."""

import hashlib
import json
import re
from contextlib import contextmanager
from urllib.parse import unquote, urlsplit

import huggingface_hub
import pytest

from tests.support.servers import web_server


def commit_of(files):
    return hashlib.sha1(repr(sorted(files.items())).encode()).hexdigest()


@contextmanager
def hub(cache, repos, gated=(), uploads=None, advertised=None):
    """`repos` maps a name to its branches, and each of those to its files. Yields the files that get downloaded.

    `advertised` is the commit that a repository's description names, which on a mirror may not be that of its files.
    """
    downloads = []

    def respond(request):
        path = unquote(urlsplit(request.path).path)
        if uploads and (answer := uploads.respond(request, path)):
            return answer
        pattern = r"/(?:api/(?:models|datasets)/|datasets/)?([^/]+/[^/]+)(?:/(revision|tree|resolve)/([^/]+)/?(.*))?"
        repo, action, revision, name = re.fullmatch(pattern, path).groups()
        if repo not in repos:
            return 404, {"X-Error-Code": "RepoNotFound"}, b""
        branches = repos[repo] | {commit_of(files): files for files in repos[repo].values()}
        if (files := branches.get(revision or "main")) is None:
            return 404, {"X-Error-Code": "RevisionNotFound"}, b""
        oids = {file: hashlib.sha1(content).hexdigest() for file, content in files.items()}
        if action == "tree":
            listing = [{"type": "file", "path": file, "size": len(files[file]), "oid": oids[file]} for file in files]
            return 200, {}, json.dumps(listing).encode()
        if action != "resolve":
            commit = advertised or commit_of(files)
            info = {"id": repo, "sha": commit, "siblings": [{"rfilename": file} for file in files]}
            return 200, {}, json.dumps(info).encode()
        if repo in gated and request.headers.get("Authorization") != "Bearer hf_accepted":
            return 401, {"X-Error-Code": "GatedRepo"}, b""
        if name not in files:
            return 404, {"X-Error-Code": "EntryNotFound", "X-Repo-Commit": commit_of(files)}, b""
        if request.command == "GET":
            downloads.append(name)
        return 200, {"X-Repo-Commit": commit_of(files), "ETag": oids[name]}, files[name]

    with web_server(respond) as address, pytest.MonkeyPatch.context() as patch:
        constants = huggingface_hub.constants
        patch.setattr(constants, "ENDPOINT", address)
        patch.setattr(constants, "HUGGINGFACE_CO_URL_TEMPLATE", address + "/{repo_id}/resolve/{revision}/{filename}")
        patch.setattr(constants, "HF_HUB_CACHE", str(cache))
        patch.setattr(huggingface_hub.hf_api.api, "endpoint", address)
        patch.setenv("HF_TOKEN", "hf_somebody_else")
        yield downloads


def files_of(folder):
    return {path.name: path.read_bytes() for path in folder.iterdir()}
