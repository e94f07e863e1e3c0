"""Packed IP addresses: 16 bytes each, with IPv4 stored as IPv4-mapped IPv6."""

import ipaddress
import socket

Network = ipaddress.IPv4Network | ipaddress.IPv6Network

_IPV4_PREFIX = bytes(10) + b"\xff\xff"


def pack_address(text: str) -> bytes | None:
    """Return the packed form of `text`, or None if it is not a valid IP address."""
    try:
        if ":" in text:
            return socket.inet_pton(socket.AF_INET6, text)
        return _IPV4_PREFIX + socket.inet_pton(socket.AF_INET, text)
    except OSError, ValueError:
        return None


def format_address(packed: bytes) -> str:
    """Return the standard text form of a packed address."""
    if packed.startswith(_IPV4_PREFIX):
        return socket.inet_ntop(socket.AF_INET, packed[12:])
    return socket.inet_ntop(socket.AF_INET6, packed)


def get_network_bounds(network: Network) -> tuple[bytes, bytes]:
    """Return the packed first and last addresses of `network`."""
    prefix = _IPV4_PREFIX if network.version == 4 else b""
    return prefix + network.network_address.packed, prefix + network.broadcast_address.packed
