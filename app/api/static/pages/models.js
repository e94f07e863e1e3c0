// A model's versions with their validation metrics, and promotion and rollback.

import { encodePath, postJson } from "../api.js";
import {
  renderBadge,
  renderCard,
  renderActionButton,
  loadSelectedModel,
  formatCount,
  renderEmptyState,
  renderDefinitionList,
  NO_MODEL_MESSAGE,
  formatPercent,
  formatTime,
} from "../components.js";
import { buildLink } from "../router.js";
import { html } from "../vendor/lit-html.js";

export async function loadModelsPage({ id }) {
  const { name, modelSelect, model } = await loadSelectedModel("models", id);
  if (!model)
    return () =>
      html`<h1>Models</h1>
        ${renderEmptyState(NO_MODEL_MESSAGE)}`;

  return () => html`
    <h1>Models</h1>
    <div class="card row">
      ${modelSelect}
      ${renderActionButton("Roll back", "admin", () => postJson(encodePath`/models/${name}/rollback`))}
      <a href=${buildLink("rankings", name)}>Feature rankings</a>
      <a href=${buildLink("map", name)}>Self-organising map</a>
    </div>
    <div class="columns versions">${model.versions.toReversed().map(renderVersionCard)}</div>
  `;
}

async function promoteVersion({ model, version }) {
  const url = encodePath`/models/${model}/promote`;
  try {
    await postJson(url, { version });
  } catch (error) {
    if (error.code !== "breaking_change") throw error;
    if (confirm(`${error.message}\n\nPromote it anyway?`))
      await postJson(url, { version, force: true });
  }
}

function renderVersionCard(version) {
  const { validation, rows, notes, options } = version.card;
  return renderCard(
    html`Version ${version.version} ${version.synthetic ? renderBadge("synthetic") : ""}
    ${version.live ? renderBadge("live") : renderActionButton("Promote", "admin", () => promoteVersion(version))}`,
    html`
      ${renderDefinitionList({
        Created: `${formatTime(version.created_at)} by ${version.created_by}`,
        "Trained on": `${formatCount(rows)} ${version.source} rows`,
        "False-alarm budget": formatPercent(options.false_alarm_budget, 2),
      })}
      ${
        validation
          ? html`<h3>On held-out rows</h3>
              ${renderEvaluation(validation)}`
          : ""
      }
      ${notes.map((note) => html`<p class="muted">${note}</p>`)}
    `,
  );
}

export const renderEvaluation = (metrics) => html`
  ${renderDefinitionList({
    Rows: formatCount(metrics.rows),
    Detected: formatPercent(metrics.detection_rate, 2),
    "False alarms": formatPercent(metrics.false_alarm_rate, 2),
    Accuracy: formatPercent(metrics.accuracy, 2),
    "KDD Cup cost": metrics.cost?.toFixed(4),
  })}
  <div class="scroll" tabindex="0">
    <table class="matrix">
      <tr>
        <th scope="col">actual ↓ predicted →</th>
        ${metrics.predicted_classes.map((name) => html`<th scope="col">${name}</th>`)}
      </tr>
      ${metrics.confusion.map((counts, row) => renderConfusionRow(metrics.true_classes[row], counts))}
    </table>
  </div>
`;

function renderConfusionRow(name, counts) {
  const total = counts.reduce((sum, count) => sum + count, 0) || 1;
  return html`<tr>
    <th scope="row">${name}</th>
    ${counts.map(
      (count) =>
        html`<td class="shaded" .style=${`--fraction: ${count / total}`}>
          ${formatCount(count)}
        </td>`,
    )}
  </tr>`;
}
