// A model's feature rankings as a sortable heat map, with the evidence for the selected cell.

import { getJson } from "../api.js";
import {
  renderCard,
  renderSelect,
  loadSelectedModel,
  formatCount,
  renderEmptyState,
  renderDefinitionList,
  NO_MODEL_MESSAGE,
  formatPercent,
  formatValue,
} from "../components.js";
import { createRedrawHandler, navigateTo } from "../router.js";
import { html } from "../vendor/lit-html.js";

const METHODS = [
  ["performance", "performance: delete a feature and refit"],
  ["svdf", "SVDF: the decision function's weights"],
];
const LEVELS = ["important", "secondary", "unimportant"];

export async function loadRankingsPage({ id, query: { method = "performance" } }) {
  const { name, modelSelect, model } = await loadSelectedModel("rankings", id);
  const renderWithControls = (content) => html`
    <h1>Rankings</h1>
    <div class="card row">
      ${modelSelect}
      ${renderSelect("Method", "method", METHODS, method, (event) =>
        navigateTo("rankings", name, { method: event.target.value }),
      )}
    </div>
    ${content}
  `;
  if (!model)
    return () =>
      html`<h1>Rankings</h1>
        ${renderEmptyState(NO_MODEL_MESSAGE)}`;
  const ranking = await getJson("/rankings", { model: name, method }).catch((error) => {
    if (error.status !== 404) throw error;
    return { classes: {}, notes: [error.message] };
  });
  const classes = Object.keys(ranking.classes);
  if (!classes.length) return () => renderWithControls(ranking.notes.map(renderEmptyState));

  const features = ranking.classes[classes[0]].toSorted(
    (left, right) => left.number - right.number,
  );
  const findEntry = (className, { feature }) =>
    ranking.classes[className].find((entry) => entry.feature === feature);
  const sumRanks = (feature) =>
    classes.reduce((sum, className) => sum + findEntry(className, feature).rank, 0);
  const sortColumns = [
    ["Feature", (feature) => feature.number],
    ...classes.map((className) => [className, (feature) => findEntry(className, feature).rank]),
  ];
  let getSortKey = sumRanks;
  let selection = { className: classes[0], entry: ranking.classes[classes[0]][0] };

  const renderHeading = ([label, getKey]) => html`
    <th scope="col" aria-sort=${getKey === getSortKey ? "ascending" : "none"}>
      <button @click=${createRedrawHandler(() => (getSortKey = getKey))}>
        ${label}${getKey === getSortKey ? " ▲" : ""}
      </button>
    </th>
  `;
  const renderCell = (className, entry) => html`
    <td>
      <button
        class="level ${entry.level}"
        aria-label="${entry.feature} for ${className}: rank ${entry.rank}, ${entry.level}"
        aria-current=${entry === selection.entry}
        @click=${createRedrawHandler(() => (selection = { className, entry }))}
      >
        ${entry.rank}
      </button>
    </td>
  `;
  const renderRow = (feature) => html`
    <tr>
      <th scope="row">${feature.feature}</th>
      ${classes.map((className) => renderCell(className, findEntry(className, feature)))}
    </tr>
  `;

  return () =>
    renderWithControls(html`
      <div class="columns">
        ${renderCard(
          "Each feature's rank in each class",
          html`<p class="row muted">
              ${LEVELS.map((level) => html`<span><i class="swatch level ${level}"></i>${level}</span>`)}
              <span>Click a heading to sort, or a cell to see its evidence.</span>
            </p>
            <div class="scroll">
              <table class="heat-map">
                <thead>
                  <tr>
                    ${sortColumns.map(renderHeading)}
                  </tr>
                </thead>
                <tbody>
                  ${features.toSorted((left, right) => getSortKey(left) - getSortKey(right)).map(renderRow)}
                </tbody>
              </table>
            </div>`,
        )}
        <div class="sticky">
          <div role="status">${renderEvidence(selection.className, selection.entry)}</div>
          ${renderRankingSummary(ranking, selection.className)}
        </div>
      </div>
    `);
}

const formatSigned = (number) => `${number > 0 ? "+" : ""}${formatValue(number)}`;
const formatChange = (fraction, change) =>
  `${formatPercent(fraction, 2)} (${formatSigned(100 * change)} points)`;

function renderEvidence(className, entry) {
  const { evidence } = entry;
  const details = evidence
    ? {
        "Accuracy without it": formatChange(evidence.accuracy, evidence.accuracy_change),
        "False positives": formatChange(
          evidence.false_positive_rate,
          evidence.false_positive_change,
        ),
        "False negatives": formatChange(
          evidence.false_negative_rate,
          evidence.false_negative_change,
        ),
        "Training cost": `${formatSigned(100 * evidence.training_cost_change)}%`,
        "Testing cost": `${formatSigned(100 * evidence.testing_cost_change)}%`,
        "Correlated features": evidence.twins.join(", "),
        Rule: evidence.rule,
      }
    : {
        Weight: formatSigned(entry.weight),
        Meaning: `${entry.category ?? "A higher value"} is evidence ${entry.weight < 0 ? "against" : "for"} ${className}`,
      };
  return renderCard(
    `${entry.feature} for ${className}`,
    html`<p>${entry.description}</p>
      ${renderDefinitionList({ Level: `${entry.level}, rank ${entry.rank}`, Column: entry.number, ...details })}`,
  );
}

function renderRankingSummary(ranking, className) {
  const agreement = ranking.agreement[className];
  return renderCard(
    `The ranking for ${className}, version ${ranking.version}`,
    html`${renderDefinitionList([
      ["Ranked on", `${formatCount(ranking.rows)} training rows`],
      ["The SVMs use", ranking.feature_set && `the feature set “${ranking.feature_set.name}”`],
      ["Important in both methods", agreement?.shared_important.join(", ")],
      ["Rank correlation of the methods", agreement?.rank_correlation.toFixed(2)],
    ])}
    ${ranking.notes.map((note) => html`<p class="muted">${note}</p>`)}`,
  );
}
