"""Kills a worker when a peer is unreachable: `watchdog.py WORKER_PID JOIN_TIMEOUT ADDRESS...`

TensorFlow detects a lost peer only inside a collective operation. At startup it blocks for an hour
while holding the GIL, so the watchdog is a separate process. It exits when its stdin closes.
"""

import os
import signal
import socket
import sys
import threading
import time

RESUME_HINT = "Run the same command on every worker to resume from the last checkpoint."

_POLL_INTERVAL_SECONDS, _CONNECT_TIMEOUT_SECONDS, _PEER_TIMEOUT_SECONDS = 1, 5, 15


def _monitor_peer(worker_pid: int, join_timeout: int, peer: str) -> None:
    host, _, port = peer.rpartition(":")
    deadline = time.monotonic() + join_timeout
    failure = (
        f"has not started within worker_timeout={join_timeout} seconds, or rejects connections "
        "from this machine: list each worker by the address from which it reaches the others"
    )
    while time.monotonic() < deadline:
        try:
            address = (host.strip("[]"), int(port))
            socket.create_connection(address, _CONNECT_TIMEOUT_SECONDS).close()
            deadline = time.monotonic() + _PEER_TIMEOUT_SECONDS
            failure = f"has been unreachable for {_PEER_TIMEOUT_SECONDS} seconds"
        except OSError:
            pass
        time.sleep(_POLL_INTERVAL_SECONDS)
    print(f"\nError: The worker at {peer} {failure}. {RESUME_HINT}", file=sys.stderr, flush=True)
    os.kill(worker_pid, signal.SIGKILL)  # Safe, since all files are written atomically.


def main(worker_pid: str, join_timeout: str, *peers: str) -> None:
    for signal_number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(signal_number, signal.SIG_IGN)
    for peer in peers:
        arguments = int(worker_pid), int(join_timeout), peer
        threading.Thread(target=_monitor_peer, args=arguments, daemon=True).start()
    sys.stdin.read()


if __name__ == "__main__":
    main(*sys.argv[1:])
