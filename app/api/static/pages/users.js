// The list of enrolled users, and one user's block scores and profile.

import { getJson, encodePath } from "../api.js";
import { createAxis, BLUE, renderChart, VERMILION } from "../chart.js";
import {
  renderBadge,
  renderCard,
  renderCommandReasons,
  formatCount,
  renderEmptyState,
  renderDefinitionList,
  renderTable,
  formatTime,
  formatValue,
} from "../components.js";
import { createAction, createRedrawHandler, navigateTo, buildLink } from "../router.js";
import { html } from "../vendor/lit-html.js";

export const loadUsersPage = (route) => (route.id ? loadUserDetail(route.id) : loadUserList(route));

export const renderBlockVerdict = (block) =>
  block.masquerade ? renderBadge("masquerade", "high") : renderBadge("normal");

async function loadUserList({ query }) {
  const page = await getJson("/users", { ...query, limit: 50 });
  const userTable = renderTable(page.users, {
    User: (user) => html`<a href=${buildLink("users", user.user)}>${user.user}</a>`,
    "Latest block": (user) => (user.latest_block ? renderBlockVerdict(user.latest_block) : "–"),
    "Last seen": (user) => html`<time>${formatTime(user.observed_at)}</time>`,
    Version: (user) => user.version,
    "Blocks learned": (user) => user.learned,
    Source: (user) => user.source,
  });
  const emptyMessage = html`Enrol users from their shell histories under
    <a href=${buildLink("train")}>Train</a>, or with <code>picket train commands PATH</code>`;

  return () => html`
    <h1>Users</h1>
    <form class="card row" @submit=${createAction((fields) => navigateTo("users", null, fields))}>
      <label>Name contains <input name="search" .value=${query.search ?? ""} /></label>
      <button class="primary">Search</button>
    </form>
    ${renderCard(
      `${formatCount(page.total)} ${query.search ? "matching" : "enrolled"}`,
      html`${page.users.length ? userTable : renderEmptyState(emptyMessage)}
      ${
        page.next
          ? html`<p>
              <a href=${buildLink("users", null, { ...query, after: page.next })}>Next page</a>
            </p>`
          : ""
      }`,
    )}
  `;
}

async function loadUserDetail(name) {
  const [user, { blocks }] = await Promise.all([
    getJson(encodePath`/users/${name}`),
    getJson(encodePath`/users/${name}/blocks`),
  ]);
  const alarms = blocks.filter((block) => block.masquerade).toReversed();
  let selectedBlock = alarms[0] ?? blocks.at(-1);
  const selectBlock = createRedrawHandler((block) => (selectedBlock = block));
  const renderAlarmButton = (block) =>
    html`<button aria-pressed=${block === selectedBlock} @click=${() => selectBlock(block)}>
      Block ${block.number}
    </button>`;

  return () => html`
    <p><a href=${buildLink("users")}>← All users</a></p>
    <h1>${user.user}</h1>
    ${renderCard(
      "Block scores",
      blocks.length
        ? html`${renderScoreChart(blocks, selectBlock)}
          ${alarms.length ? html`<p class="row">Alarms: ${alarms.map(renderAlarmButton)}</p>` : ""}`
        : renderEmptyState(
            html`No block yet. Send commands as they happen with
              <code>picket follow audit.log</code> or to <code>/masquerade/{user}/observe</code>`,
          ),
    )}
    <div class="columns">
      ${
        selectedBlock
          ? renderCard(
              html`Block ${selectedBlock.number}, ${formatTime(selectedBlock.at)}
              ${renderBlockVerdict(selectedBlock)}`,
              html`<p>
                  Score ${formatValue(selectedBlock.score)}, threshold
                  ${formatValue(selectedBlock.threshold)}
                </p>
                ${renderCommandReasons(selectedBlock.reasons)}`,
            )
          : ""
      }
      ${renderCard(
        "Profile",
        renderDefinitionList({
          Version: user.version,
          Method: user.method,
          Source: user.source,
          "Enrolled on": `${formatCount(user.versions.find((version) => version.live).commands)} commands`,
          "Blocks learned": user.learned,
          "Pending block": `${user.pending} commands`,
          Alerts: html`<a href=${buildLink("alerts", null, { user: name })}>Show alerts</a>`,
        }),
      )}
    </div>
  `;
}

function renderScoreChart(blocks, selectBlock) {
  const mapByVerdict = (alarmValue, normalValue) =>
    blocks.map((block) => (block.masquerade ? alarmValue : normalValue));
  return renderChart("Each block's score against the threshold", {
    type: "line",
    data: {
      labels: blocks.map((block) => block.number),
      datasets: [
        {
          label: "score",
          data: blocks.map((block) => block.score),
          borderColor: BLUE,
          pointBackgroundColor: mapByVerdict(VERMILION, BLUE),
          pointBorderWidth: 0,
          pointStyle: mapByVerdict("triangle", "circle"),
          pointRadius: mapByVerdict(9, 4),
        },
        {
          label: "threshold",
          data: blocks.map((block) => block.threshold),
          borderColor: VERMILION,
          borderDash: [6, 4],
          pointStyle: false,
        },
      ],
    },
    options: {
      interaction: { mode: "index", intersect: false },
      onClick: (_, [point]) => point && setTimeout(selectBlock, 0, blocks[point.index]),
      plugins: {
        tooltip: { callbacks: { title: ([point]) => formatTime(blocks[point.dataIndex].at) } },
      },
      scales: {
        x: createAxis("block of 100 commands"),
        y: createAxis("higher is more suspicious"),
      },
    },
  });
}
