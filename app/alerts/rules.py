"""Decides which suppression rule matches an alert."""

from collections import defaultdict
from collections.abc import Iterable
from datetime import datetime
from functools import lru_cache
from itertools import chain

from picket.app.alerts.search import parse_network
from picket.app.db.tables import AlertRow, SuppressionRow
from picket.app.schemas.access import is_user_match
from picket.app.schemas.constants import EndpointSide, Severity
from picket.training.data.addresses import get_network_bounds

CONDITION_NAMES = ("label", "source", "target", "port", "protocol", "domain", "user")
"""The conditions that an analyst can set."""


class RuleIndex:
    """The rules that have not expired at `now`, indexed by source address if they have one."""

    def __init__(self, rules: Iterable[SuppressionRow], now: datetime) -> None:
        self._now = now
        self._rules_by_source: defaultdict[bytes | None, list[SuppressionRow]] = defaultdict(list)
        self._network_rules: list[SuppressionRow] = []
        for rule in rules:
            if is_network_rule(rule):
                self._network_rules.append(rule)
            if not rule.is_expired(now):
                lowest, highest = _parse_bounds(rule.source) if rule.source else (None, None)
                self._rules_by_source[lowest if lowest == highest else None].append(rule)

    def find_rule(self, alert: AlertRow) -> SuppressionRow | None:
        """Return a rule that matches `alert`, or None."""
        rules = chain(self._rules_by_source[None], self._rules_by_source.get(alert.source_low, ()))
        return next((rule for rule in rules if is_rule_match(rule, alert)), None)

    def find_network_rule(self, hosts: Iterable[tuple[str, bytes]]) -> SuppressionRow | None:
        """Return one of the network rules that jointly cover an alert, unless one has expired.

        Args:
            hosts: The side and packed address of each of the alert's hosts.
        """
        hosts = list(hosts)
        rules = [
            rule
            for rule in self._network_rules
            if any(_is_within(getattr(rule, side), address, address) for side, address in hosts)
        ]
        if any(rule.is_expired(self._now) for rule in rules):
            return None
        return next(iter(rules), None)


def is_rule_match(rule: SuppressionRow, alert: AlertRow) -> bool:
    """Return whether `alert` meets every condition of `rule`, regardless of the rule's expiry.

    A network must contain all of the alert's hosts on that side.
    """
    return (
        rule.label in (None, alert.label)
        and rule.port in (None, alert.port)
        and rule.protocol in (None, alert.protocol)
        and rule.sensor in (None, alert.sensor)
        and (not rule.source or _is_within(rule.source, alert.source_low, alert.source_high))
        and (not rule.target or _is_within(rule.target, alert.target_low, alert.target_high))
        and (not rule.domain or _is_domain_match(rule, alert.domain or ""))
        and (not rule.user or (alert.user is not None and is_user_match(alert.user, rule.user)))
        and (not rule.max_severity or rule.max_severity in Severity(alert.severity).list_at_least())
    )


def is_network_rule(rule: SuppressionRow) -> bool:
    """Return whether the only condition of `rule` is a source network or a target network."""
    names = [name for name in CONDITION_NAMES if getattr(rule, name) is not None]
    return names in ([EndpointSide.SOURCE], [EndpointSide.TARGET])


def _is_domain_match(rule: SuppressionRow, domain: str) -> bool:
    # A false mark applies to the marked peer only, and not to its subdomains.
    return domain == rule.domain or (rule.alert_id is None and domain.endswith(f".{rule.domain}"))


def _is_within(network: str | None, low: bytes | None, high: bytes | None) -> bool:
    """Return whether `network` contains the packed addresses from `low` to `high`."""
    if not (network and low and high):
        return False
    lowest, highest = _parse_bounds(network)
    return lowest <= low and high <= highest


@lru_cache(maxsize=2**14)
def _parse_bounds(network: str) -> tuple[bytes, bytes]:
    return get_network_bounds(parse_network(network))
