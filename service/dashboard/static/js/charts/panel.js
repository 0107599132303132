// One metric's card: its title, newest value and chart, for one run or several.

import { h, show } from "../lib/dom.js";
import { Chart } from "./chart.js";
import { fetchCurve } from "./curves.js";
import { formatOf, isNoisy, titleOf } from "./metrics.js";
import { positionOf } from "./series.js";

const X_KINDS = { step: "whole", tokens: "whole", time: "time" };

export class Panel {
  #name;
  #chart;
  #latest = h("span.latest");
  #loaded = null;
  #loadedFor = null;

  constructor(name, onZoom) {
    this.#name = name;
    this.#chart = new Chart(titleOf(name), { onZoom, format: formatOf(name, 6) });
    const title = h("h3", { title: name }, titleOf(name));
    this.element = h("section.card.panel", { "data-metric": name }, h("header", null, title, this.#latest), this.#chart.element);
  }

  /** Fetch the curves, unless nothing that they depend on has changed. */
  async load(runs, { axis, zoom }) {
    const name = this.#name;
    const progress = runs.map((run) => [run.id, run.attempt, run.step, run.latest[name]]);
    const wanted = JSON.stringify([progress, axis, zoom]);
    if (wanted === this.#loadedFor) return false;
    const line = async (run, colour) => ({
      ...(await fetchCurve(run, name, axis, zoom)),
      colour,
      label: runs.length > 1 ? run.name : null,
    });
    this.#loaded = { lines: await Promise.all(runs.map(line)), xKind: X_KINDS[axis], zoom };
    this.#loadedFor = wanted;
    show(this.#latest, runs.length === 1 && formatOf(name, 4)(runs[0].latest[name]));
    return true;
  }

  /** `marks` are {step, kind, label}, of the first run. */
  draw(marks, { log, smoothing }) {
    if (!this.#loaded) return;
    const placed = marks.map((mark) => ({ ...mark, x: positionOf(mark.step, this.#loaded.lines[0]) }));
    this.#chart.set({
      ...this.#loaded,
      log,
      smoothing: isNoisy(this.#name) ? smoothing : 0,
      marks: placed.filter((mark) => mark.x !== null),
    });
  }
}
