// Chosen files join the form as text, under their names, which may tell the rank.

import { $, h } from "../lib/dom.js";

$("#files").onchange = async ({ target }) => {
  const field = async (file) => h("input", { type: "hidden", name: `file:${file.name}`, value: await file.text() });
  $("#diagnose").disabled = true;
  try {
    $("#file-texts").replaceChildren(...(await Promise.all([...target.files].map(field))));
  } finally {
    $("#diagnose").disabled = false;
  }
};
