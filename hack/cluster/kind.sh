# shellcheck shell=bash
# The backend for machines with Docker.

prepare() { fetch kind; }
build() { docker build --tag "$@"; }
start() { kind create cluster --name lorakeet --wait 3m; }
load() { kind load docker-image --name lorakeet "$1"; }
inside() { "$@"; }
stop() { if command -v kind >/dev/null; then kind delete cluster --name lorakeet; fi; }
