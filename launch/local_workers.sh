#!/usr/bin/env bash
# Installs, then runs N worker processes on this machine's CPU, as one run:
#
#   launch/local_workers.sh N --config=... --workdir=...
set -euo pipefail
[[ ${1:-} =~ ^[1-9][0-9]*$ ]] || { echo "Usage: $0 N FLAGS_OF_plml_tf.main" >&2; exit 1; }
worker_count=$1
shift
source "$(dirname "$0")/setup.sh"

install_project '.[pretrained]'
python=$PWD/.venv/bin/python
cd "$caller_directory"
addresses=$("$python" - "$worker_count" <<'PYTHON'
import json
import socket
import sys

servers = [socket.create_server(("localhost", 0)) for _ in range(int(sys.argv[1]))]
print(json.dumps([f"localhost:{server.getsockname()[1]}" for server in servers]))
PYTHON
)
cores=$(getconf _NPROCESSORS_ONLN)
export TF_NUM_INTRAOP_THREADS=${TF_NUM_INTRAOP_THREADS:-$(((cores + worker_count - 1) / worker_count))}
export CUDA_VISIBLE_DEVICES=

workers=()
# A script's background jobs ignore Ctrl-C, so it is forwarded as SIGTERM.
trap 'kill -TERM "${workers[@]}" 2>/dev/null || true' INT TERM
for ((index = 0; index < worker_count; index++)); do
  task="{\"type\": \"worker\", \"index\": $index}"
  TF_CONFIG="{\"cluster\": {\"worker\": $addresses}, \"task\": $task}" \
    "$python" -m plml_tf.main --config.distribute=multi_worker "$@" &
  workers+=($!)
done
status=0
for worker in "${workers[@]}"; do
  # A signal ends a wait, but the worker still has to save.
  until wait "$worker"; do
    status=$?
    kill -0 "$worker" 2>/dev/null || break
  done
done
exit "$status"
