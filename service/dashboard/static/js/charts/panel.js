// One metric's card: its title, newest value and chart, for one run or several.

import { h, show } from "../lib/dom.js";
import { byteUnit, number } from "../lib/format.js";
import { Chart } from "./chart.js";
import { fetchCurve } from "./curves.js";
import { isBytes, isNoisy, titleOf } from "./metrics.js";
import { positionOf } from "./series.js";

export class Panel {
  #name;
  #chart;
  #latest = h("span.latest");
  #loaded = null;
  #loadedFor = null;

  constructor(name, onZoom) {
    this.#name = name;
    this.#chart = new Chart(titleOf(name), onZoom);
    const title = h("h3", { title: name }, titleOf(name));
    this.element = h("section.card.panel", { "data-metric": name }, h("header", null, title, this.#latest), this.#chart.element);
  }

  /** Fetch the curves, unless nothing that they depend on has changed. */
  async load(runs, { axis, zoom }) {
    const name = this.#name;
    const progress = runs.map((run) => [run.id, run.attempt, run.step, run.latest[name]]);
    const wanted = JSON.stringify([progress, axis, zoom]);
    if (wanted === this.#loadedFor) return false;
    const [unit, unitName] = isBytes(name) ? byteUnit(Math.max(...runs.map((run) => Number(run.latest[name]) || 0))) : [1, ""];
    const line = async (run, colour) => {
      const curve = await fetchCurve(run, name, axis, zoom);
      return { ...curve, ys: curve.ys.map((y) => y / unit), colour, label: runs.length > 1 ? run.name : null };
    };
    const reach = axis === "step" ? runs.map((run) => run.step).filter(Boolean) : [];
    this.#loaded = { lines: await Promise.all(runs.map(line)), axis, zoom, reach };
    this.#loadedFor = wanted;
    show(this.#latest, runs.length === 1 && `${number(runs[0].latest[name] / unit)} `, unitName);
    return true;
  }

  /** `marks` are {step, kind, label}, of the first run. */
  draw(marks, { log, smoothing }) {
    if (!this.#loaded) return;
    const { axis, lines, zoom, reach } = this.#loaded;
    const placed = marks.map((mark) => ({ ...mark, x: axis === "step" ? mark.step : positionOf(mark.step, lines[0]) }));
    this.#chart.set({
      lines,
      zoom,
      reach,
      log,
      xKind: axis === "time" ? "time" : "whole",
      smoothing: isNoisy(this.#name) ? smoothing : 0,
      marks: placed.filter((mark) => mark.x !== null),
    });
  }
}
