// From an error to its line in the YAML or JSON text. The text need not be valid.

const indentOf = (line) => line.search(/\S/);

/** The index of the field's line, or of its nearest section's when the field is absent. */
export function lineOf({ field, message }, text) {
  const stated = message.match(/^line (\d+)/);
  if (stated) return stated[1] - 1;
  const lines = text.split("\n").map((line) => line.replace(/(^|\s)#.*/, ""));
  let block = [...lines.keys()];
  let found = null;
  for (const key of field.split(".").filter((part) => /^[^\d]/.test(part))) {
    const line = findKey(key, lines, block, found);
    if (line === undefined) break;
    found = line;
    const end = lines.findIndex((other, i) => i > line && other.trim() && indentOf(other) <= indentOf(lines[line]));
    block = block.filter((i) => i >= line && (end < 0 || i < end));
  }
  return found;
}

/** A key that starts a line wins, the outermost first; else one inside braces. */
function findKey(key, lines, block, parent) {
  const name = `["']?${key.replace(/\W/g, "\\$&")}["']?\\s*:`;
  const matching = (pattern) => block.filter((i) => new RegExp(pattern + name).test(lines[i]));
  const leading = matching("^[\\s-]*").filter((i) => i !== parent);
  return leading.sort((a, b) => indentOf(lines[a]) - indentOf(lines[b]))[0] ?? matching("[{,]\\s*")[0];
}
