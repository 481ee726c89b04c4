#!/usr/bin/env bash
# Installs, then runs lint, types and tests. Additional arguments go to pytest.
set -euo pipefail
source "$(dirname "$0")/setup.sh"

install_project '.[pretrained,litert,onnx,test]'
# The tests of the labeling page drive a browser.
if ! command -v chromium chromium-browser google-chrome > /dev/null; then
  if [ "$(id -u)" = 0 ] && command -v apt-get > /dev/null; then
    apt-get update -qq && apt-get install -y -qq --no-install-recommends chromium
  else
    echo "Warning: the browser tests will fail without chromium or google-chrome on PATH." >&2
  fi
fi
.venv/bin/ruff check .
.venv/bin/ruff format --check .
.venv/bin/mypy
exec .venv/bin/python -m pytest --numprocesses=2 --dist=loadfile "$@"
