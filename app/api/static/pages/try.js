// Scores pasted or dropped connection records and command blocks.

import { getJson, encodePath, postJson, buildQueryString, sendRequest } from "../api.js";
import {
  renderBadge,
  renderCard,
  renderSelect,
  loadSelectedModel,
  renderCommandReasons,
  formatCount,
  renderEmptyState,
  NO_MODEL_MESSAGE,
  renderTable,
  formatValue,
} from "../components.js";
import { createAction, buildLink } from "../router.js";
import { html } from "../vendor/lit-html.js";
import { renderBlockVerdict } from "./users.js";

const MAX_DISPLAYED_RESULTS = 200;
const MEDIA_TYPES = [
  ["application/json", "JSON"],
  ["text/csv", "CSV"],
  ["application/x-ndjson", "JSON Lines"],
];

export async function loadTryPage({ id }) {
  const [{ name, modelSelect, model }, { users }] = await Promise.all([
    loadSelectedModel("try", id),
    getJson("/users"),
  ]);
  let classifyResponse, blockResponse;
  const classifyRecords = createAction(async ({ records, mediaType }) => {
    classifyResponse = null;
    const query = buildQueryString({ model: name, explain: true });
    classifyResponse = await sendRequest("POST", `/classify${query}`, records, mediaType);
  });
  const scoreBlock = createAction(async ({ user, commands }) => {
    blockResponse = null;
    const lines = commands.split(/\r?\n/).filter((line) => line.trim());
    blockResponse = await postJson(encodePath`/masquerade/${user}`, { commands: lines });
  });

  return () => html`
    <h1>Try</h1>
    <div class="columns">
      ${renderCard(
        "Connection records",
        model
          ? html`<form @submit=${classifyRecords}>
                <div class="row">
                  ${modelSelect}
                  ${renderSelect("Format", "mediaType", MEDIA_TYPES, MEDIA_TYPES[0][0])}
                </div>
                ${renderDropArea("Records: paste them, or drop a file here", "records")}
                <p class="row">
                  <button class="primary">Classify</button>
                  ${
                    name === "default"
                      ? html`<button type="button" @click=${fillExample}>Use an example</button>`
                      : ""
                  }
                </p>
              </form>
              <div role="status">${classifyResponse ? renderResults(classifyResponse) : ""}</div>`
          : renderEmptyState(NO_MODEL_MESSAGE),
      )}
      ${renderCard(
        "A block of commands",
        users.length
          ? html`<form @submit=${scoreBlock}>
                <div class="row">
                  <label>User <input name="user" list="users" value=${users[0].user} /></label>
                  <datalist id="users">
                    ${users.map(({ user }) => html`<option value=${user}></option>`)}
                  </datalist>
                </div>
                ${renderDropArea("100 commands, one per line: paste them, or drop a file here", "commands")}
                <p><button class="primary">Score</button></p>
              </form>
              <div role="status">${blockResponse ? renderBlockResult(blockResponse) : ""}</div>`
          : renderEmptyState(
              html`No user is enrolled. <a href=${buildLink("train")}>Upload a shell history</a>.`,
            ),
      )}
    </div>
  `;
}

const fillExample = createAction(async (event) => {
  const { paths } = await getJson("/openapi.json");
  const { examples } = paths["/classify"].post.requestBody.content["application/json"];
  setText(event.target.form.records, JSON.stringify(examples.objects.value, null, 1));
});

function setText(textArea, text) {
  textArea.value = text;
  selectDetectedFormat(textArea);
}

function selectDetectedFormat(textArea) {
  const isJsonLines = /^\s*\{.*\}\s*\n\s*\{/.test(textArea.value);
  const index = isJsonLines ? 2 : /^\s*[[{]/.test(textArea.value) ? 0 : 1;
  if (textArea.name === "records") textArea.form.elements.mediaType.selectedIndex = index;
}

async function readDroppedFile(event) {
  const [file] = event.dataTransfer.files;
  if (!file) return;
  event.preventDefault();
  setText(event.target, await file.text());
}

const renderDropArea = (label, name) => html`
  <label>
    ${label}
    <textarea
      name=${name}
      rows="9"
      required
      spellcheck="false"
      @input=${(event) => selectDetectedFormat(event.target)}
      @dragover=${(event) => event.preventDefault()}
      @drop=${readDroppedFile}
    ></textarea>
  </label>
`;

function renderVerdict({ label, attack, overruled }) {
  if (overruled) return renderBadge(`anomaly (perhaps ${label})`, "medium");
  return renderBadge(label, attack ? "high" : "normal");
}

const renderReason = ({ feature, value, usual }) =>
  html`<div>
    ${feature} = ${formatValue(value)}
    ${usual === null || usual === value ? "" : html`<span class="muted">nearest normal: ${formatValue(usual)}</span>`}
  </div>`;

const renderResults = (response) => html`
  <h3>
    ${formatCount(response.results.filter((result) => result.attack).length)} of
    ${formatCount(response.results.length)} flagged by version ${response.version}
  </h3>
  ${response.warnings.map((warning) => html`<p class="muted">${warning}</p>`)}
  ${renderTable(response.results.slice(0, MAX_DISPLAYED_RESULTS), {
    Record: (_, index) => index + 1,
    Verdict: renderVerdict,
    Novelty: (result) => result.novelty.toFixed(2),
    Reasons: (result) => result.reasons.map(renderReason),
  })}
  ${
    response.results.length > MAX_DISPLAYED_RESULTS
      ? html`<p class="muted">
          For more than ${MAX_DISPLAYED_RESULTS}, use <code>picket classify</code>
        </p>`
      : ""
  }
`;

const renderBlockResult = (block) => html`
  <h3>
    ${renderBlockVerdict(block)} score ${formatValue(block.score)}, threshold
    ${formatValue(block.threshold)}
  </h3>
  ${renderCommandReasons(block.reasons)}
`;
