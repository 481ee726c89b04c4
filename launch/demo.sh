#!/usr/bin/env bash
# Installs, then runs every stage on synthetic images. Additional flags go to plml_tf.main.
set -euo pipefail
source "$(dirname "$0")/setup.sh"

install_project '.[pretrained]'
exec .venv/bin/python -m plml_tf.main --config=demo --workdir=runs/demo "$@"
