// Dataset upload, job submission, and one job's progress, log and result.

import { getJson, hasScope, encodePath, postJson, buildQueryString, sendRequest } from "../api.js";
import {
  renderBadge,
  renderCard,
  renderActionButton,
  renderSelect,
  formatCount,
  renderEmptyState,
  renderDefinitionList,
  isUnfinished,
  renderJobTable,
  renderTable,
  formatTime,
} from "../components.js";
import { createAction, createRedrawHandler, navigateTo, buildLink, reloadPage } from "../router.js";
import { html } from "../vendor/lit-html.js";
import { renderEvaluation } from "./models.js";

const DATASET_KINDS = [
  ["connections", "connection records or a sensor's log"],
  ["commands", "a shell history or an audit log"],
];

export const loadTrainPage = (route) => (route.id ? loadJobDetail(route) : loadJobList(route));

async function loadJobList({ setPollInterval }) {
  const [{ datasets }, { jobs }] = await Promise.all([
    getJson("/datasets"),
    getJson("/jobs", { limit: 20 }),
  ]);
  if (jobs.some(isUnfinished)) setPollInterval(2);

  return () => html`
    <h1>Train</h1>
    ${hasScope("admin") ? "" : renderEmptyState("Uploading and training need a key with the admin scope.")}
    <div class="columns">
      ${renderCard("1. Upload a dataset", renderUploadForm())}
      ${renderCard("2. Start a job", datasets.length ? renderJobForm(datasets) : renderEmptyState("Upload a dataset first."))}
    </div>
    <div class="columns">
      ${datasets.length ? renderCard("Datasets", renderDatasetTable(datasets)) : ""}
      ${jobs.length ? renderCard("Jobs", renderJobTable(jobs)) : ""}
    </div>
  `;
}

const uploadDataset = createAction(async ({ file, kind, user, labelField }) => {
  const query = buildQueryString({
    kind,
    name: file.name,
    user: kind === "commands" ? user : null,
    label: labelField || null,
  });
  selectedDatasetId = (
    await sendRequest("POST", `/datasets${query}`, file, "application/octet-stream")
  ).id;
  await reloadPage();
});

let uploadKind = "";
let selectedDatasetId;

const selectKind = createRedrawHandler((event) => (uploadKind = event.target.value));

// Nothing is preselected: a history uploaded as connection records would keep its secrets.
const renderUploadForm = () => html`
  <form class="stack" @submit=${uploadDataset}>
    <label>File, plain or compressed <input name="file" type="file" required /></label>
    ${renderSelect("Dataset type", "kind", [["", "choose…"], ...DATASET_KINDS], uploadKind, selectKind)}
    ${
      uploadKind === "commands"
        ? html`<label>User name (not needed for an audit log) <input name="user" /></label>`
        : ""
    }
    ${
      uploadKind === "connections"
        ? html`<label>A Zeek log's class field, if not "label" <input name="labelField" /></label>`
        : ""
    }
    <button class="primary" ?disabled=${!hasScope("admin") || !uploadKind}>Upload</button>
  </form>
`;

function renderJobForm(datasets) {
  const dataset = datasets.find(({ id }) => id === selectedDatasetId) ?? datasets[0];
  const isConnections = dataset.kind === "connections";
  const selectDataset = createRedrawHandler(
    (event) => (selectedDatasetId = Number(event.target.value)),
  );
  const submitJob = createAction(async ({ kind, model, budget, promote, ...fields }) => {
    const training = { options: { false_alarm_budget: budget / 100 }, promote: Boolean(promote) };
    const details = {
      "train-connections": { ...training, model, table: buildTableOptions(fields) },
      "train-commands": training,
      evaluate: { model },
    }[kind];
    navigateTo("train", (await postJson("/jobs", { kind, datasets: [dataset.id], ...details })).id);
  });
  const renderSubmitButton = (label, kind, className) =>
    html`<button name="kind" value=${kind} class=${className} ?disabled=${!hasScope("admin")}>
      ${label}
    </button>`;
  const options = datasets.map(({ id, name }) => [id, `${id}: ${name}`]);

  return html`
    <form class="stack" @submit=${submitJob}>
      ${renderSelect("Dataset", "dataset", options, dataset.id, selectDataset)}
      <div class="row">
        ${
          isConnections
            ? html`<label>Model name <input name="model" value="default" required /></label>`
            : ""
        }
        <label>
          False alarms, %
          <input name="budget" type="number" value="1" min="0.001" max="50" step="any" required />
        </label>
      </div>
      ${isConnections ? renderColumnFields() : ""}
      <label class="checkbox"
        ><input name="promote" type="checkbox" /> Promote the new version</label
      >
      <div class="row">
        ${
          isConnections
            ? [
                renderSubmitButton("Train", "train-connections", "primary"),
                renderSubmitButton("Evaluate", "evaluate", ""),
              ]
            : renderSubmitButton("Enrol", "train-commands", "primary")
        }
      </div>
    </form>
  `;
}

// Each label names its field of the job's `table` options, as a failed job's error message does.
const COLUMN_FIELDS = {
  label: "Label column (label)",
  normal_class: "Normal class (normal_class)",
  ignore_labels: "Label to skip (ignore_labels)",
  drop: "Columns to exclude (drop)",
  keep: "Columns to include (keep)",
  categories: "Categorical columns (categories)",
};

const renderColumnFields = () => html`
  <details>
    <summary>Override what Picket infers about the columns</summary>
    <div class="fields">
      ${Object.entries(COLUMN_FIELDS).map(
        ([name, label]) => html`<label>${label} <input name=${name} /></label>`,
      )}
    </div>
  </details>
`;

const buildTableOptions = (fields) =>
  Object.fromEntries(
    Object.keys(COLUMN_FIELDS)
      .filter((name) => fields[name])
      .map((name) => [
        name,
        ["label", "normal_class"].includes(name) ? fields[name] : [fields[name]],
      ]),
  );

const renderDatasetTable = (datasets) =>
  renderTable(datasets, {
    Dataset: (dataset) => `${dataset.id}: ${dataset.name}`,
    Type: (dataset) => dataset.kind,
    Size: (dataset) => `${formatCount(Math.ceil(dataset.size / 1024))} kB`,
    Action: (dataset) =>
      renderActionButton(
        "Delete",
        "admin",
        () =>
          confirm(`Delete ${dataset.name}?`) &&
          sendRequest("DELETE", encodePath`/datasets/${dataset.id}`),
      ),
  });

async function loadJobDetail({ id, setPollInterval }) {
  const job = await getJson(encodePath`/jobs/${id}`);
  if (isUnfinished(job)) setPollInterval(1);

  return () => html`
    <p><a href=${buildLink("train")}>← Datasets and jobs</a></p>
    <h1>Job ${job.id}: ${job.kind} ${renderBadge(job.status)}</h1>
    ${
      isUnfinished(job)
        ? html`<p class="card row" role="status">
            <progress value=${job.progress}></progress> ${job.stage ?? "Waiting for a worker"}
            ${renderActionButton("Cancel", "admin", () => postJson(encodePath`/jobs/${id}/cancel`))}
          </p>`
        : ""
    }
    ${job.error ? html`<p class="error">${job.error}</p>` : ""}
    <div class="columns">
      ${job.result ? renderCard("Result", RESULT_RENDERERS[job.kind](job.result)) : ""}
      ${renderCard("Log", renderTable(job.log, { Time: (line) => formatTime(line.at), Step: (line) => line.message }))}
    </div>
  `;
}

const RESULT_RENDERERS = {
  "train-connections": ({ model, version, live, decisions }) => html`
    <p>
      <a href=${buildLink("models", model)}>Version ${version} of ${model}</a>
      ${live ? "is live." : "is stored but not yet promoted."}
    </p>
    ${renderDefinitionList([
      ["Label", decisions.label_column ?? "none: the rows are a baseline of normal traffic"],
      ["Normal class", decisions.label_column && decisions.normal_class],
      ["Numbers", formatColumnNames(decisions, "number")],
      ["Categories", formatColumnNames(decisions, "category")],
      ...decisions.columns
        .filter((column) => column.role === "left out")
        .map((column) => ["Excluded", `${column.name} (${column.reason})`]),
      ...decisions.notes.map((note) => ["Note", note]),
    ])}
  `,
  "train-commands": ({ users, skipped }) =>
    renderDefinitionList([
      ...Object.entries(users).map(([name, { version, live }]) => [
        html`<a href=${buildLink("users", name)}>${name}</a>`,
        `version ${version}${live ? ", live" : ""}`,
      ]),
      ...Object.entries(skipped),
    ]),
  evaluate: (result) => renderEvaluation(result.evaluation),
  rank: ({ rankings }) =>
    rankings.map(
      ({ method, classes }) =>
        html`<h3>Important by ${method}</h3>
          ${renderDefinitionList(Object.entries(classes).map(([name, entries]) => [name, formatImportantFeatures(entries)]))}`,
    ),
};

const formatColumnNames = (decisions, role) =>
  decisions.columns
    .filter((column) => column.role === role)
    .map((column) => column.name)
    .join(", ");

const formatImportantFeatures = (entries) =>
  entries
    .filter((entry) => entry.level === "important")
    .map((entry) => entry.feature)
    .join(", ");
