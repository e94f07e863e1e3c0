// The dashboard: open alerts, verdict counts, live models with their drift, and running jobs.

import { getJson, encodePath } from "../api.js";
import { createAxis, BLUE, renderChart, VERMILION } from "../chart.js";
import {
  renderAlertTable,
  renderBadge,
  renderCard,
  formatCount,
  renderEmptyState,
  isUnfinished,
  renderJobTable,
  NO_MODEL_MESSAGE,
  formatPercent,
  renderTable,
} from "../components.js";
import { buildLink } from "../router.js";
import { html } from "../vendor/lit-html.js";

const PERIOD_MS = 5 * 60 * 1000;
const MIN_PERIOD_COUNT = 12;

export async function loadOverviewPage({ setPollInterval }) {
  setPollInterval(10);
  const [counts, { alerts }, { models }, { jobs }] = await Promise.all([
    getJson("/overview"),
    getJson("/alerts", { status: "open", order: "urgency", limit: 6 }),
    getJson("/models"),
    getJson("/jobs"),
  ]);
  const driftReports = await Promise.all(
    models.map((model) =>
      getJson(encodePath`/models/${model.name}/drift`).catch((error) => ({ error })),
    ),
  );
  const unfinishedJobs = jobs.filter(isUnfinished);
  const { high, medium, low } = counts.open_alerts;
  const scoredCount = sumCounts(counts.verdicts);
  const flaggedCount = sumCounts(counts.verdicts.filter((verdict) => verdict.attack));

  return () => html`
    <h1>Overview</h1>
    <div class="tiles">
      ${renderTile(high + medium + low, "open alerts", buildLink("alerts", null, { status: "open" }))}
      ${renderTile(high, "of high severity", buildLink("alerts", null, { status: "open", severity: "high" }))}
      ${renderTile(scoredCount, "verdicts in 24 hours", buildLink("try"))}
      ${renderTile(flaggedCount, "of them flagged", buildLink("alerts"))}
    </div>
    ${renderCard(
      "Most urgent open alerts",
      alerts.length
        ? renderAlertTable(alerts)
        : renderEmptyState(
            html`No alert is open. Send a sensor's log with <code>picket follow conn.log</code>`,
          ),
    )}
    <div class="columns">
      ${renderCard(
        "Verdicts over time",
        scoredCount
          ? renderVerdictChart(counts.verdicts)
          : renderEmptyState(
              html`Nothing was scored today. <a href=${buildLink("try")}>Try a record</a>.`,
            ),
      )}
      <div>
        ${renderCard("Live models and drift", models.length ? renderModelTable(models, driftReports) : renderEmptyState(NO_MODEL_MESSAGE))}
        ${renderCard(
          "Running jobs",
          unfinishedJobs.length
            ? renderJobTable(unfinishedJobs)
            : renderEmptyState(html`None. <a href=${buildLink("train")}>Start one</a>.`),
        )}
      </div>
    </div>
  `;
}

const sumCounts = (verdicts) => verdicts.reduce((total, verdict) => total + verdict.count, 0);

const renderTile = (count, label, href) =>
  html`<a class="card tile" href=${href}><strong>${formatCount(count)}</strong> ${label}</a>`;

const renderModelTable = (models, driftReports) =>
  renderTable(models, {
    Model: (model) => html`<a href=${buildLink("models", model.name)}>${model.name}</a>`,
    Version: (model) =>
      html`${model.live_version}
      ${model.versions.some((version) => version.live && version.synthetic) ? renderBadge("synthetic") : ""}`,
    "Drift in 24 hours": (_, index) => renderDrift(driftReports[index]),
  });

function renderDrift(report) {
  if (report.error) return report.error.message;
  if (!report.enough) return html`<span class="muted">too few records</span>`;
  const driftedFeatures = report.features.filter((feature) => feature.drifted);
  if (!driftedFeatures.length) return "none";
  return html`<details>
    <summary>${driftedFeatures.length} of ${report.features.length} features drifted</summary>
    ${renderTable(driftedFeatures, {
      Feature: (feature) => feature.feature,
      Values: (feature) => feature.grown,
      Training: (feature) => formatPercent(feature.training_share, 0),
      Recent: (feature) => formatPercent(feature.recent_share, 0),
    })}
  </details>`;
}

function renderVerdictChart(verdicts) {
  const getPeriodIndex = (verdict) => Date.parse(verdict.period) / PERIOD_MS;
  const lastPeriod = Math.max(Math.floor(Date.now() / PERIOD_MS), getPeriodIndex(verdicts.at(-1)));
  const firstPeriod = Math.min(getPeriodIndex(verdicts[0]), lastPeriod - MIN_PERIOD_COUNT + 1);
  const periods = Array.from(
    { length: lastPeriod - firstPeriod + 1 },
    (_, index) => firstPeriod + index,
  );
  const createSeries = (label, attack, backgroundColor) => {
    const data = periods.map(() => 0);
    for (const verdict of verdicts)
      if (verdict.attack === attack) data[getPeriodIndex(verdict) - firstPeriod] += verdict.count;
    return { label, data, backgroundColor };
  };
  return renderChart("Normal and flagged verdicts in each five minutes", {
    type: "bar",
    data: {
      labels: periods.map((period) => new Date(period * PERIOD_MS).toTimeString().slice(0, 5)),
      datasets: [createSeries("normal", false, BLUE), createSeries("flagged", true, VERMILION)],
    },
    options: {
      scales: {
        x: { stacked: true, grid: { display: false }, ticks: { maxTicksLimit: 8, maxRotation: 0 } },
        y: createAxis("verdicts in five minutes", { stacked: true, ticks: { precision: 0 } }),
      },
    },
  });
}
