"""Installs the programs that tests need into .tools/, from conda-forge. Needs neither root nor conda.

Usage: python -m hack.tools GROUP, which prints the folder that holds the group's programs. With `registry`
in place of a group, it prints the path of that one program, which comes from Debian.
"""

import asyncio
import fcntl
import os
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Callable
from pathlib import Path

import rattler

ROOT = Path(__file__).parent.parent / ".tools"
GROUPS = {
    "test": ["kubernetes-server=1.34", "kubernetes-client=1.34", "etcd", "kubernetes-helm=4", "seaweedfs=4.18"],
    "node": ["kubernetes-node=1.34", "coredns"],
    "azurite": ["nodejs=22"],
    "kind": ["kubernetes-kind=0.31"],
    "llama.cpp": ["llama.cpp 9222.* cpu*"],
    "ollama": ["ollama 0.24.* cpu*"],
    "skopeo": ["skopeo=1.22"],
    "lint": ["actionlint=1.7", "shellcheck=0.11"],
}
AZURITE = "azurite@3.35.0"


def _once(prefix: Path, wanted: str, install: Callable[[], object]) -> None:
    """Test processes that ask at the same time wait for the first."""
    ROOT.mkdir(exist_ok=True)
    stamp = prefix / "installed.txt"
    with (ROOT / f"{prefix.name}.lock").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        if not stamp.exists() or stamp.read_text() != wanted:
            install()
            stamp.write_text(wanted)


def programs(group: str) -> Path:
    prefix, specs = ROOT / group, GROUPS[group]
    _once(prefix, str(specs), lambda: asyncio.run(_install(specs, prefix)))
    return prefix / "bin"


def azurite() -> list[Path]:
    """The command for Microsoft's emulator of Azure's blob store, which is published for npm alone."""
    folder, place = programs("azurite"), ROOT / "azurite" / AZURITE
    command = [f"{folder}/npm", "install", f"--prefix={place}", "--ignore-scripts", "--no-audit", "--no-fund", AZURITE]
    environment = os.environ | {"PATH": f"{folder}:{os.environ['PATH']}", "NPM_CONFIG_UPDATE_NOTIFIER": "false"}
    _once(place, AZURITE, lambda: subprocess.run(command, env=environment, check=True))
    return [folder / "node", place / "node_modules/.bin/azurite-blob"]


def promtool() -> Path:
    """Returns Prometheus's rule checker, from the PATH or else from apt, as conda-forge's prometheus lacks it."""
    if found := shutil.which("promtool"):
        return Path(found)
    return _from_apt("promtool", "prometheus")  # Newer distributions have split it off the server's package.


def registry() -> Path:
    """Returns the reference OCI registry, which conda-forge lacks."""
    return Path(shutil.which("docker-registry") or _from_apt("docker-registry"))


def _from_apt(program: str, other_package: str | None = None) -> Path:
    prefix = ROOT / program
    _once(prefix, program, lambda: _unpack(program, other_package, prefix))
    return prefix / "usr/bin" / program


def _unpack(program: str, other_package: str | None, prefix: Path) -> None:
    """Unpacks apt's package without installing it. apt keeps its lists in a folder of its own, so it needs no root."""
    if not shutil.which("apt-get"):
        raise FileNotFoundError(f"put {program} on the PATH: it can be fetched only where there is apt")
    with tempfile.TemporaryDirectory() as folder:
        (Path(folder) / "partial").mkdir()
        apt = ["apt-get", "-qq", "-o", f"Dir::State::Lists={folder}", "-o", f"Dir::Cache={folder}"]
        subprocess.run([*apt, "update"], check=True)
        if subprocess.run([*apt, "download", program], cwd=folder, capture_output=True).returncode:
            subprocess.run([*apt, "download", other_package or program], cwd=folder, check=True)
        subprocess.run(["dpkg-deb", "--extract", *Path(folder).glob("*.deb"), prefix], check=True)


async def _install(specs: list[str], prefix: Path) -> None:
    print(f"fetching {', '.join(specs)}", file=sys.stderr)
    records = await rattler.solve(["conda-forge"], specs, virtual_packages=rattler.VirtualPackage.detect())
    await rattler.install(records, prefix, show_progress=False)


if __name__ == "__main__":
    print(registry() if sys.argv[1] == "registry" else programs(sys.argv[1]), flush=True)
    # One of rattler's threads may still be inside Python, and would crash an interpreter that is shutting down.
    os._exit(0)
