// A hang may yet be confirmed, or recover. The page is drawn on the server, so it reloads.

import { get, path } from "../lib/api.js";
import { $ } from "../lib/dom.js";
import { live } from "../lib/live.js";

const { id, verdict } = $("#report").dataset;

live(async () => {
  const { status, cause, confidence } = await get(path`/v1/reports/${id}`);
  if (`${status} ${cause} ${confidence}` !== verdict) location.reload();
}, 5000);
