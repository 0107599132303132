// Chosen files join the form as text, under their names, which may tell the rank.

import { acting, toast } from "../lib/actions.js";
import { $, h } from "../lib/dom.js";
import { bytes } from "../lib/format.js";

const form = $("#paste");
const limit = Number(form.dataset.limit);

form.onsubmit = acting(async () => {
  const files = [...$("#files").files];
  if (!fits(files.reduce((sum, file) => sum + file.size, 0))) return;
  const field = async (file) => h("input", { type: "hidden", name: `file:${file.name}`, value: await file.text() });
  try {
    $("#file-texts").replaceChildren(...(await Promise.all(files.map(field))));
  } catch {
    return toast("A file has changed or gone since it was chosen. Choose the files again.", "danger");
  }
  if (fits(String(new URLSearchParams(new FormData(form))).length)) form.submit();
});

function fits(size) {
  if (size <= limit) return true;
  toast(`That is ${bytes(size)} to send, and the limit is ${bytes(limit)}. Give only the end of each log, or run stagewatch diagnose on the files.`, "danger");
  return false;
}
