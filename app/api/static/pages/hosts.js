// The hosts ranked by risk, and one host's alerts, peers and services.

import { getJson, encodePath } from "../api.js";
import {
  renderAlertTable,
  renderBadge,
  renderCard,
  renderDefinitionList,
  renderEmptyState,
  renderHostLink,
  renderTable,
  formatBytes,
  formatCount,
  formatTime,
  formatValue,
} from "../components.js";
import { createAction, navigateTo, buildLink } from "../router.js";
import { html } from "../vendor/lit-html.js";

export const loadHostsPage = (route) => (route.id ? loadHostDetail(route.id) : loadHostList());

async function loadHostList() {
  const { hosts, total } = await getJson("/hosts");
  const showHost = createAction(({ address }) => navigateTo("hosts", address.trim()));

  return () => html`
    <h1>Hosts</h1>
    <form class="card row" @submit=${showHost}>
      <label>IP address <input name="address" required /></label>
      <button class="primary">Show</button>
    </form>
    ${renderCard(
      `Highest risk: ${formatCount(hosts.length)} of ${formatCount(total)} hosts with alerts`,
      hosts.length
        ? renderTable(hosts, {
            Host: (host) => renderHostLink(host.address),
            Risk: (host) => formatValue(host.risk),
            Severity: (host) => renderBadge(host.severity),
            "Alerts as source": (host) => host.source_alert_count,
            "Alerts as target": (host) => host.target_alert_count,
            Labels: (host) => host.labels.join(", "),
            "Last seen": (host) => html`<time>${formatTime(host.last_seen)}</time>`,
          })
        : renderEmptyState("No host has an open alert."),
    )}
  `;
}

async function loadHostDetail(address) {
  const host = await getJson(encodePath`/hosts/${address}`);

  return () => html`
    <p><a href=${buildLink("hosts")}>← All hosts</a></p>
    <h1>${host.address} ${host.severity ? renderBadge(host.severity) : ""}</h1>
    <div class="columns">
      ${renderCard(
        "Summary",
        renderDefinitionList({
          Risk: formatValue(host.risk),
          Connections: formatCount(host.connection_count),
          Peers: formatCount(host.peer_count),
          "First seen": formatTime(host.first_seen),
          "Last seen": formatTime(host.last_seen),
        }),
      )}
      ${host.services.length ? renderCard("Services", renderServiceTable(host.services)) : ""}
    </div>
    ${renderCard(
      "Alerts",
      host.alerts.length ? renderAlertTable(host.alerts) : renderEmptyState("No alerts."),
    )}
    ${host.peers.length ? renderCard("Peers", renderPeerTable(host.peers)) : ""}
  `;
}

const renderServiceTable = (services) =>
  renderTable(services, {
    Role: (service) => service.role,
    Port: (service) => [service.port, service.protocol].filter(Boolean).join("/"),
    Service: (service) => service.service,
    Connections: (service) => formatCount(service.count),
    Peers: (service) => formatCount(service.peer_count),
  });

const renderPeerTable = (peers) =>
  renderTable(peers, {
    Address: (peer) => renderHostLink(peer.address),
    Name: (peer) => peer.name,
    Direction: (peer) => peer.direction,
    Ports: (peer) => peer.ports.join(", "),
    Connections: (peer) => formatCount(peer.count),
    Sent: (peer) => formatBytes(peer.sent_bytes),
    Received: (peer) => formatBytes(peer.received_bytes),
    "Last seen": (peer) => html`<time>${formatTime(peer.last_seen)}</time>`,
  });
