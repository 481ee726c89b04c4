#!/usr/bin/env bash
# Installs with CUDA's libraries, then trains on this machine's GPUs: all of them, or those that
# CUDA_VISIBLE_DEVICES lists. The flags go to plml_tf.main.
set -euo pipefail
source "$(dirname "$0")/setup.sh"

install_project '.[pretrained,gpu]'
python=$PWD/.venv/bin/python
cd "$caller_directory"
"$python" - <<'PYTHON'
import sys

import tensorflow as tf

if not tf.config.list_physical_devices("GPU"):
    sys.exit("Error: TensorFlow sees no GPU. Check the driver with nvidia-smi.")
PYTHON
exec "$python" -m plml_tf.main --config.distribute=local "$@"
