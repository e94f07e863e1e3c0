// The entry point: the page layout, navigation, theme and sign-in form.

import { getJson, postJson, sendRequest, session } from "./api.js";
import { loadAlertsPage } from "./pages/alerts.js";
import { loadHostsPage } from "./pages/hosts.js";
import { loadMapPage } from "./pages/map.js";
import { loadModelsPage } from "./pages/models.js";
import { loadOverviewPage } from "./pages/overview.js";
import { loadRankingsPage } from "./pages/rankings.js";
import { loadTrainPage } from "./pages/train.js";
import { loadTryPage } from "./pages/try.js";
import { loadUsersPage } from "./pages/users.js";
import { createAction, getCurrentRoute, buildLink, renderPage, startRouter } from "./router.js";
import { html } from "./vendor/lit-html.js";

const PAGES = {
  overview: loadOverviewPage,
  alerts: loadAlertsPage,
  hosts: loadHostsPage,
  models: loadModelsPage,
  rankings: loadRankingsPage,
  map: loadMapPage,
  users: loadUsersPage,
  try: loadTryPage,
  train: loadTrainPage,
};
const SESSION_URL = "/console/session";
const root = document.documentElement;

const signIn = createAction(async ({ key }) => {
  await postJson(SESSION_URL, { key });
  location.reload();
});

const signOut = createAction(async () => {
  await sendRequest("DELETE", SESSION_URL);
  location.reload();
});

const renderSignInPage = () => html`
  <form class="card sign-in" @submit=${signIn}>
    <h1>Sign in</h1>
    <label>API key <input name="key" type="password" required autofocus /></label>
    <button class="primary">Sign in</button>
    <p class="muted">
      The key needs the read, triage or admin scope. Create one with
      <code>picket keys create NAME --scope triage</code>
    </p>
  </form>
`;

function toggleTheme() {
  root.dataset.theme = localStorage.theme = root.dataset.theme === "dark" ? "light" : "dark";
  renderPage();
}

const renderNavigation = () => html`
  <nav aria-label="Pages">
    ${Object.keys(PAGES).map(
      (name) =>
        html`<a href=${buildLink(name)} aria-current=${name === getCurrentRoute().section && "page"}
          >${name[0].toUpperCase() + name.slice(1)}</a
        >`,
    )}
    <a href="/docs">API</a>
  </nav>
`;

const renderLayout = (content, error) => html`
  <header>
    <a class="brand" href="#/"><img src="/console/static/icon.svg" alt="" />Picket</a>
    ${session.current ? renderNavigation() : ""}
    <div class="row">
      <button @click=${toggleTheme}>${root.dataset.theme === "dark" ? "Light" : "Dark"}</button>
      ${
        session.current?.is_demo === false
          ? html`<button @click=${signOut}>Sign out ${session.current.name}</button>`
          : ""
      }
    </div>
  </header>
  <main tabindex="-1">
    ${error ? html`<p class="error" role="alert">${error.message}</p>` : ""} ${content}
  </main>
`;

const prefersDark = matchMedia("(prefers-color-scheme: dark)").matches;
root.dataset.theme = localStorage.theme ?? (prefersDark ? "dark" : "light");
session.current = await getJson(SESSION_URL).catch(() => null);
const signInRoutes = Object.keys(PAGES).map((name) => [name, async () => renderSignInPage]);
startRouter(session.current ? PAGES : Object.fromEntries(signInRoutes), renderLayout);
