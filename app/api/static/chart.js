// A custom element that wraps a Chart.js chart and applies the theme's colours.

import { html } from "./vendor/lit-html.js";

// Okabe and Ito's colours, which colour-blind readers can tell apart.
export const COLOURS = [
  "#0072b2",
  "#e69f00",
  "#d55e00",
  "#cc79a7",
  "#009e73",
  "#56b4e9",
  "#f0e442",
];
export const [BLUE, , VERMILION] = COLOURS;

class ChartElement extends HTMLElement {
  #chart;

  set config(config) {
    // The element has its size and colours only after the whole page has rendered.
    queueMicrotask(() => this.isConnected && this.#renderCanvas(config));
  }

  #renderCanvas(config) {
    const style = getComputedStyle(this);
    Object.assign(Chart.defaults, {
      color: style.color,
      borderColor: style.borderColor,
      animation: false,
      maintainAspectRatio: false,
    });
    Chart.defaults.plugins.legend.labels.boxWidth = 14;
    this.#chart?.destroy();
    this.replaceChildren(document.createElement("canvas"));
    this.#chart = new Chart(this.firstChild, config);
  }

  disconnectedCallback() {
    this.#chart?.destroy();
  }
}

customElements.define("picket-chart", ChartElement);

export const createAxis = (text, overrides = {}) => ({
  title: { display: true, text },
  ...overrides,
});

export const renderChart = (description, config) =>
  html`<picket-chart role="img" aria-label=${description} .config=${config}></picket-chart>`;
