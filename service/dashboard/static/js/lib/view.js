// What a page shows is kept in its address, so that a link or a reload gives the same view.

import { query } from "./api.js";

const current = () => new URLSearchParams(location.search);

export const view = {
  get: (key) => current().get(key),
  all: (key) => current().getAll(key),

  /** A number, or null when the key is absent or holds something else. */
  number(key) {
    const value = Number.parseFloat(view.get(key));
    return Number.isFinite(value) ? value : null;
  },

  /** The address of this view with some keys changed. Null removes a key. */
  with(changes) {
    const kept = Object.fromEntries([...current().keys()].map((key) => [key, view.all(key)]));
    return location.pathname + query({ ...kept, ...changes });
  },

  set: (changes) => history.replaceState(null, "", view.with(changes)),
  /** As `set`, and the browser's Back button undoes it. */
  push: (changes) => history.pushState(null, "", view.with(changes)),
};

/** Keep a form control and the key of its name in step. `fallback` stays out of the address. */
export function bind(control, onChange, fallback = "") {
  const isSwitch = control.type === "checkbox";
  const read = () => {
    if (isSwitch) control.checked = view.get(control.name) === "1";
    else control.value = view.get(control.name) ?? fallback;
    if (control.selectedIndex === -1) control.value = fallback;
  };
  read();
  addEventListener("popstate", read);
  control.addEventListener("input", () => {
    const value = isSwitch ? (control.checked ? "1" : "") : control.value;
    view.set({ [control.name]: value === fallback ? null : value });
    onChange();
  });
}
