// The spec's text box, with numbered lines and each error level with the line that it is about.

import { $, h, show } from "../lib/dom.js";
import { lineOf } from "./locate.js";

const LEAST_LINES = 16;

export class Editor {
  #box = $("#spec");
  #faulty = new Set();

  constructor(onChange) {
    this.#box.addEventListener("input", () => {
      this.#number();
      onChange();
    });
    this.#number();
  }

  get text() {
    return this.#box.value;
  }

  set text(text) {
    this.#box.value = text;
    this.#box.dispatchEvent(new Event("input"));
  }

  /** `errors` are {field, message}. */
  showErrors(errors) {
    const placed = errors.map((error) => ({ ...error, line: lineOf(error, this.text) })).sort((a, b) => a.line - b.line);
    this.#faulty = new Set(placed.map((error) => error.line));
    this.#box.ariaInvalid = String(errors.length > 0);
    this.#number();
    $("#errors").replaceChildren();
    for (const error of placed) this.#place(this.#note(error), $("#lines").children[error.line]);
  }

  #number() {
    const numbers = this.text.split("\n").map((_, line) => h(this.#faulty.has(line) ? "div.faulty" : "div", null, line + 1));
    show($("#lines"), numbers);
    this.#box.rows = Math.max(numbers.length + 1, LEAST_LINES);
  }

  #note({ field, message, line }) {
    const where = line !== null && !message.startsWith("line ") && h("button.plain", { type: "button", onclick: () => this.#select(line) }, `line ${line + 1}`);
    return h("div.error", null, h("p", null, field && [h("strong.mono", null, field), " "], message), where);
  }

  /** On a narrow screen the errors come below the text, and the gap is never positive. */
  #place(note, row) {
    $("#errors").append(note);
    const gap = row ? row.getBoundingClientRect().top - 8 - note.getBoundingClientRect().top : 0;
    note.style.marginTop = `${Math.max(gap, 0)}px`;
  }

  #select(line) {
    const lines = this.text.split("\n");
    const start = lines.slice(0, line).reduce((sum, text) => sum + text.length + 1, 0);
    this.#box.focus();
    this.#box.setSelectionRange(start, start + (lines[line]?.length ?? 0));
  }
}
