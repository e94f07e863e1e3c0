"""Decides which addresses are internal, that is, on the monitored network."""

from collections.abc import Sequence
from ipaddress import ip_network

import numpy as np
import polars as pl

from picket.training.data.addresses import Network, get_network_bounds, pack_address

PRIVATE_NETWORKS = tuple(
    map(
        ip_network,
        ("10.0.0.0/8", "172.16.0.0/12", "192.168.0.0/16", "100.64.0.0/10", "fc00::/7"),
    )
)
LINK_NETWORKS = tuple(
    map(ip_network, ("0.0.0.0/32", "127.0.0.0/8", "169.254.0.0/16", "::/127", "fe80::/10"))
)
MULTICAST_NETWORKS = tuple(map(ip_network, ("224.0.0.0/4", "255.255.255.255/32", "ff00::/8")))
MIN_INTERNAL_FRACTION = 0.5
"""A sensor sees its own network's traffic, so most connections have an internal endpoint."""


def match_networks(addresses: pl.Series, networks: Sequence[Network]) -> pl.Series:
    """Return the distinct `addresses` that lie in one of `networks`."""
    distinct = addresses.unique().drop_nulls()
    packed = np.array([pack_address(address) for address in distinct], "S16")
    is_inside = np.zeros(len(packed), np.bool_)
    for lowest, highest in map(get_network_bounds, networks):
        is_inside |= (packed >= np.bytes_(lowest)) & (packed <= np.bytes_(highest))
    return distinct.filter(is_inside)


def find_internal_addresses(connections: pl.DataFrame, networks: Sequence[Network]) -> pl.Series:
    """Return the internal addresses among the endpoints of `connections`.

    They are those in `networks`, or else those that the log flags as local, or else those in the
    private ranges. Without `networks` and flags, where private addresses take part in less than
    half of the IPv4 (or IPv6) connections, the /24 (or /64) that takes part in most is added.
    """
    addresses = pl.concat([connections["source"], connections["target"]])
    if networks:
        return match_networks(addresses, [*networks, *LINK_NETWORKS])
    flags = pl.concat([connections["is_source_local"], connections["is_target_local"]])
    internal = match_networks(addresses, PRIVATE_NETWORKS + LINK_NETWORKS)
    if flags.any():
        # Rows without flags, such as logins with no connection row, go by the private ranges.
        unflagged = internal.filter(~internal.is_in(addresses.filter(~flags).implode()))
        return pl.concat([unflagged, addresses.filter(flags)]).unique()
    pairs = connections.group_by("source", "target").len().drop_nulls()
    for family in pairs.with_columns(is_ipv6=_is_ipv6()).partition_by("is_ipv6"):
        if network := _infer_site_network(family, internal):
            internal = pl.concat([internal, match_networks(addresses, [network])])
    return internal


def _is_ipv6() -> pl.Expr:
    return pl.col("source").cast(pl.String).str.contains(":", literal=True)


def _infer_site_network(pairs: pl.DataFrame, private: pl.Series) -> Network | None:
    """Return the public network that the sensor evidently monitors, if there is one.

    `pairs` has `source`, `target` and their connection count `len`, in one address family.
    """
    public = pairs.filter(~pl.any_horizontal(pl.col("source", "target").is_in(private.implode())))
    is_ipv6 = pairs["is_ipv6"][0]
    # IPv6 hosts have public addresses, and link-local traffic can outnumber their connections.
    required_count = MIN_INTERNAL_FRACTION * int((public if is_ipv6 else pairs)["len"].sum())
    if public.is_empty():
        return None
    addresses = pl.concat([public["source"], public["target"]]).unique()
    networks = [_get_enclosing_network(address) for address in addresses]
    sides = public.with_columns(
        pl.col("source", "target").replace_strict(addresses, networks, return_dtype=pl.String)
    )
    as_source = sides.select("len", network="source", client_count="len")
    as_target = sides.filter(pl.col("source") != pl.col("target")).select("len", network="target")
    totals = pl.concat([as_source, as_target], how="diagonal").group_by("network").sum()
    # In a tie, as in a capture of two hosts, the client is internal.
    network, count, _ = totals.sort("len", "client_count", "network").row(-1)
    return ip_network(network) if count > required_count else None


def _get_enclosing_network(address: str) -> str:
    """Return the /24 of an IPv4 address, or the /64 of an IPv6 address."""
    if ":" in address:
        return str(ip_network(f"{address}/64", strict=False))
    return f"{address.rpartition('.')[0]}.0/24"
