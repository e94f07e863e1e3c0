"""Approximates Zeek's `conn_state` and `history` from the TCP flags that each side sent."""

from functools import lru_cache

FIN, SYN, RST, PUSH, ACK = 1, 2, 4, 8, 16


@lru_cache(maxsize=1024)
def derive_tcp_state(client_flags: int, server_flags: int) -> tuple[str, str]:
    """Return `conn_state` and `history`, given the union of the flags that each side sent."""
    # In `history`, upper case letters are the client's and lower case letters the server's.
    flag_by_letter = {"S": client_flags & SYN, "h": server_flags & SYN, "A": client_flags & ACK}
    for letter, flag in (("D", PUSH), ("F", FIN), ("R", RST)):
        flag_by_letter |= {letter: client_flags & flag, letter.lower(): server_flags & flag}
    history = "".join(letter for letter, flag in flag_by_letter.items() if flag)
    return _derive_state(client_flags, server_flags), history


def _derive_state(client_flags: int, server_flags: int) -> str:
    if not client_flags & SYN:
        return "OTH"
    if not server_flags & SYN:
        if server_flags & RST:
            return "REJ"
        return "RSTOS0" if client_flags & RST else "SH" if client_flags & FIN else "S0"
    if client_flags & server_flags & FIN:
        return "SF"
    if (client_flags | server_flags) & RST:
        return "RSTO" if client_flags & RST else "RSTR"
    return "S2" if client_flags & FIN else "S3" if server_flags & FIN else "S1"
