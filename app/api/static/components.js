// Formatters and components that several pages use. lit-html inserts every value as text.

import { getJson, hasScope } from "./api.js";
import { createAction, navigateTo, buildLink, reloadPage } from "./router.js";
import { html } from "./vendor/lit-html.js";

export const formatCount = (value) => value.toLocaleString("en");
export const formatPercent = (fraction, digits = 1) =>
  fraction === null ? "–" : `${(100 * fraction).toFixed(digits)}%`;
export const formatTime = (timestamp) =>
  timestamp ? new Date(timestamp).toLocaleString("sv") : "–";

export function formatBytes(byteCount) {
  const units = ["B", "kB", "MB", "GB", "TB"];
  const exponent = Math.min(Math.floor(Math.log10(Math.max(byteCount, 1)) / 3), units.length - 1);
  return `${formatValue(byteCount / 1000 ** exponent)} ${units[exponent]}`;
}

export function formatValue(cell) {
  if (typeof cell !== "number") return cell ?? "–";
  return Math.abs(cell) >= 1000 ? cell.toFixed(0) : String(Number(cell.toPrecision(3)));
}

export const renderBadge = (text, kind = text) => html`<span class="badge ${kind}">${text}</span>`;
export const renderEmptyState = (message) => html`<p class="empty">${message}</p>`;
export const renderCard = (title, content) =>
  html`<section class="card">
    <h2>${title}</h2>
    ${content}
  </section>`;

// `columns` maps each heading to a function of (row, index) that returns the cell's content.
export const renderTable = (rows, columns) => html`
  <div class="scroll" tabindex="0">
    <table>
      <thead>
        <tr>
          ${Object.keys(columns).map((heading) => html`<th scope="col">${heading}</th>`)}
        </tr>
      </thead>
      <tbody>
        ${rows.map(
          (row, index) =>
            html`<tr>
              ${Object.values(columns).map((renderCell) => html`<td>${renderCell(row, index)}</td>`)}
            </tr>`,
        )}
      </tbody>
    </table>
  </div>
`;

export const renderDefinitionList = (entries) => html`
  <dl>
    ${(Array.isArray(entries) ? entries : Object.entries(entries))
      .filter(([, definition]) => (definition ?? "") !== "")
      .map(
        ([name, definition]) =>
          html`<dt>${name}</dt>
            <dd>${definition}</dd>`,
      )}
  </dl>
`;

// Each option is a value, or a [value, text] pair.
export const renderSelect = (label, name, options, selected, onChange) => html`
  <label>
    ${label}
    <select name=${name} aria-label=${label} @change=${onChange}>
      ${options
        .map((option) => (Array.isArray(option) ? option : [option, option]))
        .map(
          ([option, text]) =>
            html`<option value=${option} .selected=${option === selected}>${text}</option>`,
        )}
    </select>
  </label>
`;

// A button that calls `onClick` and reloads the page. It is disabled if the session lacks `scope`.
export const renderActionButton = (label, scope, onClick) => html`
  <button
    type="button"
    ?disabled=${!hasScope(scope)}
    title=${hasScope(scope) ? "" : `Requires a key with the ${scope} scope`}
    @click=${createAction(async (event) => {
      await onClick(event);
      await reloadPage();
    })}
  >
    ${label}
  </button>
`;

export const NO_MODEL_MESSAGE = html`There is no connection model yet.
  <a href=${buildLink("train")}>Upload a dataset and train one</a>.`;

// Returns the model called `name` (or the default one) and a select that switches to another.
export async function loadSelectedModel(section, name) {
  const { models } = await getJson("/models");
  const names = models.map((model) => model.name);
  name ??= names.includes("default") ? "default" : names[0];
  if (name && !names.includes(name)) throw new Error(`No model is named ${name}.`);
  const modelSelect = renderSelect("Model", "model", names, name, (event) =>
    navigateTo(section, event.target.value),
  );
  return { name, modelSelect, model: models.find((model) => model.name === name) };
}

export const renderFeatureReasons = (reasons) =>
  renderTable(reasons, {
    Feature: (reason) => reason.feature,
    Value: (reason) => formatValue(reason.value),
    "Nearest normal": (reason) => formatValue(reason.usual),
    Detector: (reason) => (reason.detector === "svm" ? "SVM" : "SOM"),
  });

export const renderCommandReasons = (reasons) =>
  renderTable(reasons, {
    Command: (reason) => html`<code>${reason.command}</code>`,
    Reason: (reason) => (reason.kind === "absent" ? "usually present, but absent" : "unusual"),
    "Count in this block": (reason) => reason.count,
    "Frequency in the user's blocks": (reason) => formatPercent(reason.usual, 0),
  });

export const renderHostLink = (address) =>
  html`<a class="nowrap" href=${buildLink("hosts", address)}>${address}</a>`;

// Renders the alert's one host on a side, or else the host with the most connections.
export function renderEndpoint(address, topHosts) {
  // An alert of an earlier release may have a network in place of an address.
  if (address) return address.includes("/") ? address : renderHostLink(address);
  return topHosts.length ? html`${renderHostLink(topHosts[0].address)} and others` : null;
}

export const renderAlertTable = (alerts) =>
  renderTable(alerts, {
    Alert: (alert) => html`<a href=${buildLink("alerts", alert.id)}>${alert.summary}</a>`,
    Severity: (alert) => renderBadge(alert.severity),
    Label: (alert) => alert.label,
    Source: (alert) => alert.user ?? renderEndpoint(alert.source, alert.top_sources),
    Target: (alert) => alert.domain ?? renderEndpoint(alert.target, alert.top_targets),
    Status: (alert) => alert.status,
    "Last seen": (alert) => html`<time>${formatTime(alert.last_seen)}</time>`,
  });

export const isUnfinished = (job) => ["queued", "running"].includes(job.status);

export const renderJobTable = (jobs) =>
  renderTable(jobs, {
    Job: (job) => html`<a href=${buildLink("train", job.id)}>${job.id}: ${job.kind}</a>`,
    Status: (job) => renderBadge(job.status),
    Progress: (job) =>
      job.status === "running"
        ? html`<progress value=${job.progress}></progress> ${job.stage}`
        : job.error,
    Submitted: (job) => html`<time>${formatTime(job.created_at)}</time>`,
  });
