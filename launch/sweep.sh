#!/usr/bin/env bash
# Installs, then runs a table or a figure of either paper. --help lists them.
set -euo pipefail
source "$(dirname "$0")/setup.sh"

install_project '.[pretrained]'
python=$PWD/.venv/bin/python
cd "$caller_directory"
exec "$python" -m plml_tf.sweep "$@"
