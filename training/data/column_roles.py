"""The column names that denote hosts and ports, in flow exports and in flow tables."""

import re
from collections.abc import Iterable, Mapping

ENDPOINT_COLUMN_NAMES = {
    "source": "source_ip src_ip src_addr src4_addr src6_addr src_ip_addr source_address saddr sa"
    " ipv4_src_addr ipv6_src_addr id.orig_h",
    "target": "destination_ip dst_ip dest_ip dst_addr dst4_addr dst6_addr dst_ip_addr"
    " destination_address daddr da ipv4_dst_addr ipv6_dst_addr id.resp_h",
    "source_port": "source_port src_port src_pt sport sp l4_src_port id.orig_p",
    "port": "destination_port dst_port dest_port dst_pt dport dsport dp l4_dst_port id.resp_p",
}
"""By role, the names that CICFlowMeter, NFStream, nfdump, Argus, AWS, nProbe and Zeek use."""


def to_column_key(name: str) -> str:
    """Return `name` in lower case without punctuation: `Src IP` and `src_ip` give `srcip`."""
    return re.sub(r"[\W_]+", "", name.lower())


def index_column_roles(names_by_role: Mapping[str, str]) -> dict[str, str]:
    """Return the role of each column key, given each role's space-separated names."""
    return {
        to_column_key(name): role for role, names in names_by_role.items() for name in names.split()
    }


_ENDPOINT_ROLE_BY_KEY = index_column_roles(ENDPOINT_COLUMN_NAMES)


def find_endpoint_columns(names: Iterable[str]) -> dict[str, str]:
    """Return the first of `names` for each endpoint role, or {} unless both hosts have one."""
    columns: dict[str, str] = {}
    for name in names:
        if role := _ENDPOINT_ROLE_BY_KEY.get(to_column_key(name)):
            columns.setdefault(role, name)
    return columns if {"source", "target"} <= columns.keys() else {}
