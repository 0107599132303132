// Log lines that follow the end while the reader is there, and hold still otherwise.

import { button } from "../lib/actions.js";
import { get, path } from "../lib/api.js";
import { h, show } from "../lib/dom.js";
import { moment } from "../lib/format.js";
import { empty } from "../lib/parts.js";

const AT_A_TIME = 500;
const MOST_KEPT = 5000;
const COLOUR_CODE = /\x1b\[[0-9;]*[A-Za-z]/g;

export class LogView {
  #address;
  #filters = null;
  #last = null;
  #lines = h("div.lines");
  #status = h("div");
  #earlier = button("Show earlier lines", () => this.#loadEarlier());
  #toEnd = button("Follow the end ↓", () => this.#scrollToEnd(), "to-end");
  #scroller = h("div.log", { tabindex: 0, role: "region", "aria-label": "Log" }, this.#earlier, this.#status, this.#lines);
  element = h("div.log-frame", null, this.#scroller, this.#toEnd);

  constructor(runId) {
    this.#address = path`/v1/runs/${runId}/logs`;
    this.#earlier.hidden = this.#toEnd.hidden = true;
    this.#scroller.onscroll = () => (this.#toEnd.hidden = this.#isAtEnd());
    show(this.#status, h("p.loading", null, "Loading the log…"));
  }

  /** Add what is new. Other `filters` ({rank, search}) than last time start afresh. */
  async update(filters) {
    const isSame = JSON.stringify(filters) === JSON.stringify(this.#filters);
    if (isSame && !this.#isAtEnd()) return;
    const after = isSame ? this.#last : null;
    const { items } = await get(this.#address, { ...filters, after, tail: AT_A_TIME });
    if (isSame && !(items.length && this.#isAtEnd())) return;
    // After a burst of more than one answer holds, keeping the old lines would hide a gap.
    if (!isSame || items.length === AT_A_TIME) this.#startAfresh(filters, items);
    this.#lines.append(...items.map((line) => this.#row(line)));
    while (this.#lines.children.length > MOST_KEPT) {
      this.#lines.firstChild.remove();
      this.#earlier.hidden = false;
    }
    this.#last = items.at(-1)?.id ?? this.#last;
    show(this.#status, this.#last === null && whyEmpty(filters));
    this.#scrollToEnd();
  }

  #startAfresh(filters, items) {
    this.#filters = filters;
    this.#last = null;
    this.#lines.replaceChildren();
    this.#earlier.hidden = items.length < AT_A_TIME;
  }

  async #loadEarlier() {
    const first = this.#lines.firstChild;
    const { items } = await get(this.#address, { ...this.#filters, before: first.dataset.id, tail: AT_A_TIME });
    if (!first.isConnected) return;
    const fromEnd = this.#scroller.scrollHeight - this.#scroller.scrollTop;
    this.#lines.prepend(...items.map((line) => this.#row(line)));
    this.#earlier.hidden = items.length < AT_A_TIME;
    this.#scroller.scrollTop = this.#scroller.scrollHeight - fromEnd;
  }

  #row({ id, time, rank, attempt, text }) {
    const when = moment(time * 1000);
    return h(
      "div",
      { "data-id": id },
      h("time", { title: `${when}, attempt ${attempt}` }, when.slice(-8)),
      h("span.who", null, rank === null ? "launcher" : `rank ${rank}`),
      h("span", null, highlight(text.replace(COLOUR_CODE, ""), this.#filters.search)),
    );
  }

  #isAtEnd() {
    const { scrollHeight, scrollTop, clientHeight } = this.#scroller;
    return scrollHeight - scrollTop - clientHeight < 24;
  }

  #scrollToEnd() {
    this.#scroller.scrollTop = this.#scroller.scrollHeight;
  }
}

function highlight(text, search) {
  const start = search ? text.toLowerCase().indexOf(search.toLowerCase()) : -1;
  if (start < 0) return text;
  const end = start + search.length;
  return [text.slice(0, start), h("mark", null, text.slice(start, end)), text.slice(end)];
}

function whyEmpty({ search, rank }) {
  if (search) return empty("No line matches", "Try another search. New lines that match appear here.");
  return empty(rank == null ? "Nothing is logged yet" : `Rank ${rank} has logged nothing`, "Lines appear here as they are printed.");
}
