"""The Hub's upload API, as huggingface_hub uses it: create, preupload, Git LFS's batch API, and an NDJSON commit."""

import base64
import hashlib
import json
import re

from tests.support.hub import commit_of

WRITER, READER = "hf_may_write", "hf_may_read"
_ROLES = {f"Bearer {WRITER}": "write", f"Bearer {READER}": "read"}


def _json(content, status=200):
    return status, {"Content-Type": "application/json"}, json.dumps(content).encode()


class Uploads:
    def __init__(self, repos):
        self._repos, self._blobs, self.created, self.commits = repos, {}, [], []

    def respond(self, request, path):
        """None for what is no upload."""
        role, address = _ROLES.get(request.headers.get("Authorization")), f"http://{request.headers['Host']}"
        if path == "/api/whoami-v2":
            return _json({"name": "org", "auth": {"accessToken": {"role": role}}}, 200 if role else 401)
        if request.command not in ("POST", "PUT"):
            return None
        body = request.rfile.read(int(request.headers["Content-Length"]))
        if path.startswith("/blobs/"):  # a presigned address
            self._blobs[hashlib.sha256(body).hexdigest()] = body
            return _json({})
        if path == "/api/validate-yaml":
            return _json({})
        if role != "write":
            return _json({"error": "this token may not write"}, 403)
        if path == "/api/repos/create":
            asked = json.loads(body)
            if (name := f"{asked['organization']}/{asked['name']}") in self._repos:
                return _json({"url": f"{address}/{name}"}, 409)
            self._repos[name] = {"main": {".gitattributes": b"*.safetensors filter=lfs"}}
            self.created.append(asked)
            return _json({"url": f"{address}/{name}"})
        if path.endswith(".git/info/lfs/objects/batch"):
            objects = json.loads(body)["objects"]
            return _json({"objects": [o | {"actions": {"upload": {"href": f"{address}/blobs/x"}}} for o in objects]})
        name, action = re.fullmatch(r"/api/models/([^/]+/[^/]+)/(preupload|commit)/main", path).groups()
        if action == "preupload":
            modes = {f["path"]: "lfs" if "safetensors" in f["path"] else "regular" for f in json.loads(body)["files"]}
            return _json(
                {"files": [{"path": p, "uploadMode": mode, "shouldIgnore": False} for p, mode in modes.items()]}
            )
        files = dict(self._repos[name]["main"])
        for line in map(json.loads, body.splitlines()):
            kind, value = line["key"], line["value"]
            if kind == "header" and value.get("parentCommit", commit_of(files)) != commit_of(files):
                return _json({"error": "the branch has moved"}, 412)
            if kind == "deletedFile":
                del files[value["path"]]
            elif kind != "header":
                files[value["path"]] = (
                    self._blobs[value["oid"]] if kind == "lfsFile" else base64.b64decode(value["content"])
                )
        self._repos[name]["main"] = files
        self.commits.append(files)
        return _json({"commitUrl": f"{address}/{name}/commit/{'0' * 40}", "commitOid": "0" * 40})
