"""The test S3 servers' credentials, and what obstore cannot do for them."""

import subprocess
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from obstore.store import S3Store

KEYS = {"AWS_ACCESS_KEY_ID": "test-key-id", "AWS_SECRET_ACCESS_KEY": "test-secret-key"}


def create_bucket(endpoint: str, name: str) -> None:
    """Waits for the server to start."""
    command = ["curl", "--silent", "--show-error", "--output", "/dev/null", "--write-out", "%{http_code}", "-X", "PUT"]
    command += ["--aws-sigv4", "aws:amz:us-east-1:s3", "--user", ":".join(KEYS.values()), f"{endpoint}/{name}"]
    for _ in range(300):
        answer = subprocess.run(command, capture_output=True, text=True)
        if answer.stdout in ("200", "409"):
            return
        time.sleep(0.2)
    raise TimeoutError(f"could not create the bucket: {answer.stdout} {answer.stderr}")


@contextmanager
def cluster_bucket(name: str) -> Iterator[S3Store]:
    """A bucket on the test cluster's S3 server, through a port forward."""
    command = ["kubectl", "port-forward", "--namespace", "s3", "--address", "127.0.0.1", "service/s3", "18333:8333"]
    with subprocess.Popen(command, stdout=subprocess.DEVNULL) as forward:
        try:
            create_bucket(endpoint := "http://127.0.0.1:18333", name)
            key, secret = KEYS.values()
            yield S3Store(
                name,
                endpoint=endpoint,
                access_key_id=key,
                secret_access_key=secret,
                client_options={"allow_http": True},
            )
        finally:
            forward.kill()


def upload_folder(bucket: S3Store, folder: Path, prefix: str) -> None:
    for path in folder.iterdir():
        bucket.put(f"{prefix}/{path.name}", path)
