// A model's self-organising map: its U-matrix, unit classes, prototypes and training trace.

import { getJson, encodePath } from "../api.js";
import { createAxis, BLUE, renderChart, COLOURS, VERMILION } from "../chart.js";
import {
  renderCard,
  loadSelectedModel,
  formatCount,
  renderEmptyState,
  renderDefinitionList,
  NO_MODEL_MESSAGE,
  formatPercent,
  formatValue,
} from "../components.js";
import { createRedrawHandler, renderPage } from "../router.js";
import { html } from "../vendor/lit-html.js";

const NORMAL_COLOUR = "#c3ced9";
const ATTACK_COLOURS = COLOURS.slice(1);
const MIN_DISTANCE_COLOUR = "#12304f";
const MAX_DISTANCE_COLOUR = "#fbe96b";

export async function loadMapPage({ id }) {
  const { name, modelSelect, model } = await loadSelectedModel("map", id);
  if (!model)
    return () =>
      html`<h1>Map</h1>
        ${renderEmptyState(NO_MODEL_MESSAGE)}`;
  const som = await getJson(encodePath`/models/${name}/map`);
  const distances = som.u_matrix.flat();
  const maxDistance = Math.max(...distances) || 1;
  const maxHitCount = Math.max(...som.units.map((unit) => unit.hits));
  let selectedIndex = som.units.findIndex((unit) => unit.hits === maxHitCount);

  const indexOffsets = { ArrowLeft: -1, ArrowRight: 1, ArrowUp: -som.side, ArrowDown: som.side };
  const handleArrowKey = (event) => {
    const nextButton = event.currentTarget.children[selectedIndex + indexOffsets[event.key]];
    if (!nextButton) return;
    event.preventDefault();
    selectedIndex += indexOffsets[event.key];
    renderPage();
    nextButton.focus();
  };
  const renderGrid = (getColour, getText) => html`
    <div class="units" .style=${`--side: ${som.side}`} @keydown=${handleArrowKey}>
      ${som.units.map(
        (unit, index) =>
          html`<button
            .style=${`background: ${getColour(unit, index)}`}
            aria-label="${formatPosition(unit)}: ${unit.label ?? "no rows"}"
            aria-current=${index === selectedIndex}
            tabindex=${index === selectedIndex ? 0 : -1}
            @click=${createRedrawHandler(() => (selectedIndex = index))}
          >
            ${getText(unit) || ""}
          </button>`,
      )}
    </div>
  `;
  const getDistanceColour = (_, index) =>
    `color-classCounts(in oklab, ${MAX_DISTANCE_COLOUR} ${(100 * distances[index]) / maxDistance}%, ${MIN_DISTANCE_COLOUR})`;
  // Attack classes are numbered as well as coloured, because there may be overrides classes than colours.
  const getClassIndex = (label) => Math.max(som.classes.indexOf(label), 0);
  const getClassColour = (label) => {
    if (label === null) return "var(--page)";
    return getClassIndex(label)
      ? ATTACK_COLOURS[(getClassIndex(label) - 1) % ATTACK_COLOURS.length]
      : NORMAL_COLOUR;
  };
  const classLegend = [...som.classes, null].map((label) =>
    renderSwatch(getClassColour(label), `${getClassIndex(label) || ""} ${label ?? "no rows"}`),
  );

  return () => html`
    <h1>Map</h1>
    <div class="card row">
      ${modelSelect}
      <span class="muted">
        Version ${som.version}: ${som.side} × ${som.side} units, ${som.split_units.length} of them
        refined by a second level. Quantisation error ${formatValue(som.quantisation_error)},
        topographic error ${formatPercent(som.topographic_error)}.
      </span>
    </div>
    <div class="columns maps">
      ${renderCard(
        "U-matrix",
        html`${renderGrid(getDistanceColour, () => "")}
          <p class="row muted">
            ${renderSwatch(MIN_DISTANCE_COLOUR, "near its neighbours")}
            ${renderSwatch(MAX_DISTANCE_COLOUR, "far from its neighbours")}
          </p>`,
      )}
      ${renderCard(
        "Classes",
        html`${renderGrid(
            (unit) => getClassColour(unit.label),
            (unit) => getClassIndex(unit.label),
          )}
          <p class="row muted">${classLegend}</p>`,
      )}
      <div role="status">${renderUnitCard(som.units[selectedIndex])}</div>
    </div>
    ${renderCard(`Training trace (${som.training})`, renderTraceChart(som.trace))}
  `;
}

const formatPosition = (unit) => `Row ${unit.row + 1}, column ${unit.column + 1}`;

const renderSwatch = (colour, label) =>
  html`<span><i class="swatch" .style=${`background: ${colour}`}></i>${label}</span>`;

function renderUnitCard(unit) {
  const classCounts = Object.entries(unit.classes).map(
    ([name, rowCount]) => `${formatCount(rowCount)} ${name}`,
  );
  const prototype = Object.entries(unit.prototype).map(([name, cell]) => [name, formatValue(cell)]);
  return renderCard(
    formatPosition(unit),
    html`<p>Training rows: ${classCounts.join(", ") || "none"}</p>
      <h3>Prototype</h3>
      <div class="prototype" tabindex="0">${renderDefinitionList(prototype)}</div>`,
  );
}

function renderTraceChart(trace) {
  const createSeries = (label, field, overrides) => ({
    label,
    data: trace.map((step) => ({ x: step.presentations, y: step[field] })),
    pointStyle: false,
    borderWidth: 2,
    ...overrides,
  });
  return renderChart("Distance to the best-matching unit, and the learning rate, during training", {
    type: "line",
    data: {
      datasets: [
        createSeries("distance to the best-matching unit", "mean_distance", { borderColor: BLUE }),
        createSeries("learning rate", "learning_rate", {
          borderColor: VERMILION,
          borderDash: [6, 4],
          yAxisID: "rate",
        }),
      ],
    },
    options: {
      interaction: { mode: "index", intersect: false },
      scales: {
        x: createAxis("rows presented", {
          type: "linear",
          bounds: "data",
          ticks: { includeBounds: false },
        }),
        y: createAxis("distance", { beginAtZero: true }),
        rate: createAxis("learning rate", {
          position: "right",
          beginAtZero: true,
          grid: { display: false },
        }),
      },
    },
  });
}
