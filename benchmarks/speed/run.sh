#!/usr/bin/env bash
# Installs the PyTorch peers in a separate environment, then times both implementations:
#
#   benchmarks/speed/run.sh CIFAR100_DIRECTORY [--jobs=PATTERNS] [--networks=conv4:32,resnet12:84]
#
# PEERS sets that environment's directory. It takes about 6 GB.
set -euo pipefail
source "$(dirname "$0")/../../launch/setup.sh"

install_project '.[pretrained]'
checkout=$PWD
peers=${PEERS:-$checkout/.venv-peers}
requirements=benchmarks/speed/peers/requirements.txt
if ! cmp -s "$requirements" "$peers/installed.txt"; then
  create_environment "$peers"
  "$peers/bin/pip" install --quiet --requirement "$requirements"
  # torchmeta pins an old torch. semilearn requires aim, which has no build for this Python.
  "$peers/bin/pip" install --quiet --no-deps torchmeta==1.8.0 semilearn==0.3.2
  cp "$requirements" "$peers/installed.txt"
fi
cd "$caller_directory"
PYTHONPATH=$checkout exec "$checkout/.venv/bin/python" -m benchmarks.speed.compare_peers \
  --peer="$peers/bin/python" "$@"
