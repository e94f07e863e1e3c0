// The alert list with its filters and suppressions, and one alert's details and triage form.

import { getJson, encodePath, postJson, buildQueryString, sendRequest } from "../api.js";
import { BLUE, createAxis, renderChart } from "../chart.js";
import {
  renderAlertTable,
  renderBadge,
  renderCard,
  renderActionButton,
  renderSelect,
  renderCommandReasons,
  formatCount,
  renderEmptyState,
  renderDefinitionList,
  renderEndpoint,
  renderFeatureReasons,
  renderHostLink,
  renderTable,
  formatTime,
} from "../components.js";
import { createAction, navigateTo, buildLink } from "../router.js";
import { html } from "../vendor/lit-html.js";

const STATUSES = [
  ["", "open or marked"],
  ...["open", "true", "false", "suppressed", "watching", "withdrawn"],
];
const SEVERITIES = [["", "any"], ["medium", "medium or high"], "high"];
const KINDS = [["", "any"], "connection", "masquerade", "gap", "health"];
const ORDERS = [
  ["urgency", "most urgent first"],
  ["newest", "newest first"],
];
const RULE_CONDITIONS = [
  ...["label", "source", "target", "port", "protocol", "domain", "user"],
  ...["sensor", "max_severity"],
];

export const loadAlertsPage = (route) =>
  route.id ? loadAlertDetail(route.id) : loadAlertList(route);

async function loadAlertList({ query }) {
  const { before, order = "urgency", ...filters } = query;
  const firstPageQuery = { ...filters, order };
  const [page, { suppressions }] = await Promise.all([
    getJson("/alerts", { ...query, order }),
    getJson("/suppressions"),
  ]);
  const renderTextFilter = (label, name) =>
    html`<label>${label} <input name=${name} .value=${query[name] ?? ""} /></label>`;
  const renderExportLink = (format) =>
    html`<a href="/alerts/export${buildQueryString({ ...filters, format })}"
      >${format.toUpperCase()}</a
    >`;

  return () => html`
    <h1>Alerts</h1>
    <form class="card row" @submit=${createAction((fields) => navigateTo("alerts", null, fields))}>
      ${renderSelect("Status", "status", STATUSES, query.status ?? "")}
      ${renderSelect("Severity", "severity", SEVERITIES, query.severity ?? "")}
      ${renderSelect("Kind", "kind", KINDS, query.kind ?? "")}
      ${renderTextFilter("Host or network", "host")} ${renderTextFilter("User", "user")}
      ${renderTextFilter("Label", "label")} ${renderTextFilter("Domain", "domain")}
      ${renderSelect("Order", "order", ORDERS, order)}
      <button class="primary">Filter</button>
    </form>
    ${renderCard(
      `${formatCount(page.total)} matching`,
      page.alerts.length
        ? html`${renderAlertTable(page.alerts)}
            <p class="row">
              ${before ? html`<a href=${buildLink("alerts", null, firstPageQuery)}>First page</a>` : ""}
              ${
                page.next
                  ? html`<a href=${buildLink("alerts", null, { ...firstPageQuery, before: page.next })}
                      >Next page</a
                    >`
                  : ""
              }
              <span class="muted"
                >Export all as ${renderExportLink("csv")} or ${renderExportLink("json")}</span
              >
            </p>`
        : renderEmptyState(
            html`Widen the filter, or send a sensor's log with <code>picket follow conn.log</code>`,
          ),
    )}
    ${suppressions.length ? renderCard("Suppressions", renderSuppressionTable(suppressions)) : ""}
  `;
}

const renderSuppressionTable = (suppressions) =>
  renderTable(suppressions, {
    Suppresses: (suppression) =>
      RULE_CONDITIONS.filter((name) => suppression[name] !== null)
        .map((name) => `${name.replace("_", " ")} ${suppression[name]}`)
        .join(", "),
    Hits: (suppression) => formatCount(suppression.hit_count),
    Expires: ({ expires_at }) => (expires_at ? formatTime(expires_at) : "never"),
    "From alert": ({ alert_id }) =>
      alert_id ? html`<a href=${buildLink("alerts", alert_id)}>${alert_id}</a>` : "",
    Note: (suppression) => suppression.note,
    "Created by": (suppression) => suppression.created_by,
    Created: (suppression) => formatTime(suppression.created_at),
    Action: (suppression) =>
      renderActionButton("Delete", "triage", () =>
        sendRequest("DELETE", encodePath`/suppressions/${suppression.id}`),
      ),
  });

async function loadAlertDetail(id) {
  const alert = await getJson(encodePath`/alerts/${id}`);
  const { marks } = await getJson(encodePath`/alerts/${id}/marks`);
  const fieldNames = Object.keys(alert.samples[0] ?? {});

  return () => html`
    <p><a href=${buildLink("alerts")}>← All alerts</a></p>
    <h1>${alert.summary} ${renderBadge(alert.severity)}</h1>
    <div class="columns">
      ${renderCard(
        `Alert ${alert.id}`,
        renderDefinitionList({
          Status: renderBadge(alert.status),
          Label: alert.label,
          Source: renderEndpoint(alert.source, alert.top_sources),
          Target: renderEndpoint(alert.target, alert.top_targets),
          Port: alert.port,
          Domain: alert.domain,
          User: alert.user && html`<a href=${buildLink("users", alert.user)}>${alert.user}</a>`,
          Count: formatCount(alert.count),
          "First seen": formatTime(alert.first_seen),
          "Last seen": formatTime(alert.last_seen),
          Sensor: alert.sensor,
          Model: alert.version && `${alert.model ?? "the user's profile"}, version ${alert.version}`,
          "Marked by": alert.marked_by,
          Suppression: alert.suppression_id && `rule ${alert.suppression_id}`,
        }),
      )}
      <div>
        ${renderCard("Why it was raised", renderReasons(alert))}
        ${renderCard("Triage", renderTriageForm(alert))}
        ${marks.length ? renderCard("History", renderMarkTable(marks)) : ""}
      </div>
    </div>
    ${alert.timeline.length && alert.count > 1 ? renderCard("Timeline", renderTimeline(alert)) : ""}
    <div class="columns">
      ${renderTopHosts("Top sources", alert.top_sources)}
      ${renderTopHosts("Top targets", alert.top_targets)}
    </div>
    ${
      fieldNames.length
        ? renderCard(
            "Sample records",
            renderTable(
              alert.samples,
              Object.fromEntries(
                fieldNames.map((name) => [name, (sample) => renderExactValue(sample[name])]),
              ),
            ),
          )
        : ""
    }
  `;
}

const renderMarkTable = (marks) =>
  renderTable(marks, {
    Time: (mark) => formatTime(mark.at),
    By: (mark) => mark.actor ?? "",
    Mark: (mark) => mark.status,
    Comment: (mark) => mark.note,
  });

function renderReasons({ kind, reasons }) {
  if (kind === "masquerade") return renderCommandReasons(reasons);
  // The reasons in an alert of an earlier release have no sentence.
  if (!reasons.every((reason) => reason.text)) return renderFeatureReasons(reasons);
  return html`<ul>
    ${reasons.map((reason) => html`<li>${reason.text}</li>`)}
  </ul>`;
}

function renderTimeline({ timeline, first_seen, last_seen }) {
  const start = Date.parse(first_seen);
  const intervalMilliseconds = (Date.parse(last_seen) - start) / timeline.length;
  return renderChart("The alert's connections over time", {
    type: "bar",
    data: {
      labels: timeline.map((_, index) => formatTime(start + index * intervalMilliseconds)),
      datasets: [{ data: timeline, backgroundColor: BLUE }],
    },
    options: {
      plugins: { legend: { display: false } },
      scales: {
        x: { grid: { display: false }, ticks: { maxTicksLimit: 6, maxRotation: 0 } },
        y: createAxis("Connections", { ticks: { precision: 0 } }),
      },
    },
  });
}

const renderTopHosts = (title, hosts) =>
  hosts.length > 1
    ? renderCard(
        title,
        renderTable(hosts, {
          Host: (host) => renderHostLink(host.address),
          Connections: (host) => formatCount(host.count),
        }),
      )
    : "";

// Not rounded: an analyst searches the log for these values.
const renderExactValue = (cell) => html`<span class="nowrap">${cell ?? "–"}</span>`;

function renderTriageForm(alert) {
  const readNote = (event) => event.target.form.note.value;
  const renderMarkButton = (label, status) =>
    renderActionButton(label, "triage", (event) =>
      sendRequest(
        "PATCH",
        encodePath`/alerts/${alert.id}`,
        JSON.stringify({ status, note: readNote(event), revision: alert.revision }),
      ),
    );
  const source = alert.user ?? alert.source;
  // The source of an earlier release's alert may be a network that covers most of the internet.
  const isSingleSource = source && (alert.user || !source.includes("/"));
  const suppressButton = renderActionButton(`Suppress ${source}`, "triage", (event) =>
    postJson("/suppressions", { [alert.user ? "user" : "host"]: source, note: readNote(event) }),
  );
  return html`
    <form @submit=${(event) => event.preventDefault()}>
      <label>Note <input name="note" maxlength="2000" .value=${alert.note} /></label>
      <p class="row">
        ${renderMarkButton("Mark true", "true")} ${renderMarkButton("Mark false", "false")}
        ${["true", "false"].includes(alert.status) ? renderMarkButton("Reopen", "open") : ""}
        ${isSingleSource && alert.status !== "suppressed" ? suppressButton : ""}
      </p>
    </form>
  `;
}
