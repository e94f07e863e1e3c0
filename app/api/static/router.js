// Renders the page that the URL fragment names.
//
// A page loader is an async function of ({ id, query, setPollInterval }) that fetches the page's
// data and returns a view: a function that returns the page's template. `renderPage` calls the
// current view again, and `reloadPage` calls the loader first.

import { buildQueryString } from "./api.js";
import { html, render } from "./vendor/lit-html.js";

let pageLoaders, renderLayout, pollTimer;
let renderView = () => "";
let displayedError = null;
// Incremented by each load, so that the result of a superseded load is discarded.
let latestLoadId = 0;

export function getCurrentRoute() {
  const url = new URL(location.hash.slice(1) || "/", location.origin);
  const [, section, id] = url.pathname.split("/");
  const query = Object.fromEntries(url.searchParams);
  return { section: section || "overview", id: id && decodeURIComponent(id), query };
}

export const buildLink = (section, id = null, query = {}) =>
  `#/${section}${id === null ? "" : `/${encodeURIComponent(id)}`}${buildQueryString(query)}`;

export function navigateTo(section, id, query) {
  location.hash = buildLink(section, id, query);
}

// `loaders` maps each section to its page loader. `layout` is a function of (content, error).
export function startRouter(loaders, layout) {
  [pageLoaders, renderLayout] = [loaders, layout];
  addEventListener("hashchange", handleNavigation);
  return handleNavigation();
}

async function handleNavigation() {
  const previouslyFocused = document.activeElement;
  displayedError = null;
  await reloadPage({ isNewPage: true });
  // If the focused element was removed, keyboard focus would reset to the top of the document.
  if (!previouslyFocused.isConnected) document.querySelector("main").focus();
}

export async function reloadPage({ isNewPage = false } = {}) {
  const loadId = ++latestLoadId;
  const route = getCurrentRoute();
  let pollSeconds = null;
  const setPollInterval = (seconds) => (pollSeconds = seconds);
  clearTimeout(pollTimer);
  try {
    if (!Object.hasOwn(pageLoaders, route.section)) throw new Error("Page not found.");
    const view = await pageLoaders[route.section]({ ...route, setPollInterval });
    if (loadId !== latestLoadId) return;
    renderView = view;
    if (displayedError?.isLoadError) displayedError = null;
  } catch (error) {
    if (loadId !== latestLoadId) return;
    displayedError = Object.assign(error, { isLoadError: true });
    if (isNewPage)
      renderView = () => html`<p><a href=${buildLink(route.section)}>Start again</a></p>`;
  }
  renderPage();
  if (pollSeconds) pollTimer = setTimeout(reloadPage, pollSeconds * 1000);
}

export function renderPage() {
  render(renderLayout(renderView(), displayedError), document.body);
  const heading = document.querySelector("h1")?.textContent.trim();
  document.title = heading ? `${heading} – Picket` : "Picket";
}

// Returns an event handler that calls `updateState` and renders the page again.
export const createRedrawHandler = (updateState) => (event) => {
  updateState(event);
  renderPage();
};

// Returns an event handler that awaits `callback`, displays any error, and ignores further events
// until it finishes. `callback` receives a submitted form's fields, or otherwise the event.
export const createAction = (callback) => async (event) => {
  event.preventDefault();
  const target = event.currentTarget;
  if (target.ariaBusy) return;
  target.ariaBusy = "true";
  displayedError = null;
  try {
    await callback(
      target instanceof HTMLFormElement ? readFormFields(target, event.submitter) : event,
    );
  } catch (error) {
    displayedError = error;
  }
  target.ariaBusy = null;
  renderPage();
};

const readFormFields = (form, submitter) => Object.fromEntries(new FormData(form, submitter));
