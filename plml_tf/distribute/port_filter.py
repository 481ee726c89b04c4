"""Restricts a worker's port to connections from the cluster's own addresses.

TensorFlow's server listens on every interface and runs any graph that a caller sends. Its socket
cannot be reached before it accepts connections, so a guard socket takes the port first, with
SO_REUSEPORT, and TensorFlow's socket joins that group. A classic BPF program routes a packet from a
listed address to TensorFlow's socket, and any other to the guard, which drops everything.
"""

import contextlib
import ctypes
import functools
import ipaddress
import os
import socket
import struct
import sys
from collections.abc import Iterable

from plml_tf.errors import UserError

type Address = ipaddress.IPv4Address | ipaddress.IPv6Address
# (opcode, instructions to skip if true, instructions to skip if false, operand)
type Instruction = tuple[int, int, int, int]

# From linux/filter.h and asm-generic/socket.h.
_SO_ATTACH_FILTER, _SO_ATTACH_REUSEPORT_CBPF = 26, 51
_LOAD_WORD, _LOAD_BYTE, _SHIFT_RIGHT, _JUMP_IF_EQUAL, _RETURN = 0x20, 0x30, 0x74, 0x15, 0x06
_IP_HEADER = 2**32 - 0x100000
_SOURCE_OFFSETS = {4: 12, 6: 8}
_GUARD_INDEX, _SERVER_INDEX = 0, 1


@functools.cache  # TensorFlow's server, once started, lasts as long as the process.
def restrict_port(port: int, hosts: tuple[str, ...]) -> None:
    """Admits only `hosts` to `port` until the process ends. Call it before the server starts."""
    addresses = _resolve_hosts(hosts)
    try:
        if sys.platform != "linux":
            raise OSError(f"socket filters need Linux, and this is {sys.platform}")
        # With SO_REUSEPORT, a port that another run holds would be shared without an error.
        _bind_like_grpc(port, socket.SO_REUSEADDR).close()
        with _bind_like_grpc(port, socket.SO_REUSEPORT) as guard:
            _attach_program(guard, _SO_ATTACH_FILTER, [(_RETURN, 0, 0, 0)])
            guard.listen()
            _attach_program(guard, _SO_ATTACH_REUSEPORT_CBPF, _build_router(addresses))
            guard.detach()  # Closing it would move TensorFlow's socket to the guard's index.
    except OSError as error:
        raise UserError(
            f"distribute=multi_worker cannot reserve port {port} for the cluster's own addresses, "
            f"so this worker does not start: {error}"
        ) from error
    os.environ["TF_GRPC_REUSE_PORT"] = "true"


def _resolve_hosts(hosts: Iterable[str]) -> set[Address]:
    addresses = set()
    for host in hosts:
        try:
            records = socket.getaddrinfo(host, None, type=socket.SOCK_STREAM)
        except OSError as error:
            raise UserError(f"The worker host {host!r} cannot be resolved: {error}") from error
        addresses |= {ipaddress.ip_address(record[4][0]) for record in records}
    # Debian resolves a machine's own name to 127.0.1.1, which is reached from 127.0.0.1.
    if any(address.is_loopback for address in addresses):
        addresses |= {ipaddress.ip_address("127.0.0.1"), ipaddress.ip_address("::1")}
    return addresses


def _bind_like_grpc(port: int, option: int) -> socket.socket:
    """Binds as gRPC does, since a group holds sockets of one family: dual stack if ::1 exists."""
    family = socket.AF_INET
    with contextlib.suppress(OSError), socket.socket(socket.AF_INET6) as probe:
        probe.bind(("::1", 0))
        family = socket.AF_INET6
    bound_socket = socket.socket(family)
    try:
        if family == socket.AF_INET6:
            bound_socket.setsockopt(socket.IPPROTO_IPV6, socket.IPV6_V6ONLY, False)
        for name in (socket.SO_REUSEADDR, option):
            bound_socket.setsockopt(socket.SOL_SOCKET, name, True)
        bound_socket.bind(("", port))
    except OSError:
        bound_socket.close()
        raise
    return bound_socket


def _build_router(addresses: Iterable[Address]) -> list[Instruction]:
    """Returns a program that yields the index, in the port's group, of the socket for a packet."""
    program = []
    for address in addresses:
        # Built from the end, so that each failed comparison skips the rest of its block.
        block = [(_RETURN, 0, 0, _SERVER_INDEX)]
        for index, (word,) in enumerate(struct.iter_unpack("!I", address.packed)):
            offset = _IP_HEADER + _SOURCE_OFFSETS[address.version] + 4 * index
            block = [(_LOAD_WORD, 0, 0, offset), (_JUMP_IF_EQUAL, 0, len(block), word), *block]
        program += [(_LOAD_BYTE, 0, 0, _IP_HEADER), (_SHIFT_RIGHT, 0, 0, 4)]
        program += [(_JUMP_IF_EQUAL, 0, len(block), address.version), *block]
    return [*program, (_RETURN, 0, 0, _GUARD_INDEX)]


def _attach_program(target: socket.socket, option: int, program: list[Instruction]) -> None:
    code = ctypes.create_string_buffer(b"".join(struct.pack("HBBI", *step) for step in program))
    sock_fprog = struct.pack("HP", len(program), ctypes.addressof(code))
    target.setsockopt(socket.SOL_SOCKET, option, sock_fprog)
