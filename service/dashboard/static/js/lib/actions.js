// Buttons that change something: asking first, and saying how it went.

import { Problem } from "./api.js";
import { $, h, show } from "./dom.js";

let toastTimer;

export function toast(message, tone = "info") {
  show($("#toast"), h(`div.${tone}`, null, message));
  clearTimeout(toastTimer);
  toastTimer = setTimeout(() => show($("#toast")), tone === "danger" ? 15_000 : 5000);
}

export function describe(problem) {
  return problem.errors.map(({ field, message }) => `${field}: ${message}`).join("\n") || problem.message;
}

/** A click handler that ignores further clicks while `action` runs, and shows its failure. */
export function acting(action) {
  return async (event) => {
    event.preventDefault();
    const target = event.currentTarget;
    if (target.busy) return;
    target.busy = true;
    try {
      await action();
    } catch (error) {
      if (!(error instanceof Problem)) throw error;
      toast(describe(error), "danger");
    } finally {
      target.busy = false;
    }
  };
}

export const button = (label, action, classes) => h("button", { type: "button", class: classes, onclick: acting(action) }, label);

/** Resolves with the form's values, or with null when the person backs out. */
export function ask({ title, body, yes, no = "Back", grave = false }) {
  const form = h(
    "form",
    { method: "dialog" },
    h("h2", null, title),
    body,
    h(
      "div.buttons",
      null,
      h("button", { type: "button", onclick: () => dialog.close() }, no),
      h(`button.${grave ? "grave" : "primary"}`, { value: "yes" }, yes),
    ),
  );
  const dialog = h("dialog.question", { "aria-label": title }, form);
  document.body.append(dialog);
  dialog.showModal();
  return new Promise((resolve) => {
    dialog.onclose = () => {
      resolve(dialog.returnValue === "yes" ? Object.fromEntries(new FormData(form)) : null);
      dialog.remove();
    };
  });
}
