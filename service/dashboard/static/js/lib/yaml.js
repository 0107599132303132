// Specs as YAML text. Reading YAML is left to the server.

const RESERVED = /^(true|false|yes|no|on|off|null|y|n)$/i;

export const isSection = (value) => value !== null && typeof value === "object" && !Array.isArray(value);

/** What is null is left out, as it means the default. */
export function toYaml(section, indent = "") {
  return Object.entries(section)
    .filter(([, value]) => value !== null)
    .map(([key, value]) => {
      const nested = isSection(value) && toYaml(value, `${indent}  `);
      return `${indent}${inline(key)}:${nested ? `\n${nested}` : ` ${inline(value)}\n`}`;
    })
    .join("");
}

export function inline(value) {
  if (Array.isArray(value)) return `[${value.map(inline).join(", ")}]`;
  const isPlain = typeof value === "string" && /^[A-Za-z_/][\w./-]*$/.test(value) && !RESERVED.test(value);
  return isPlain ? value : JSON.stringify(value);
}

/** Map from dotted path to value, for everything that is not itself a section. */
export function flatten(section, prefix = "") {
  return new Map(
    Object.entries(section).flatMap(([key, value]) =>
      isSection(value) ? [...flatten(value, `${prefix}${key}.`)] : [[prefix + key, value]],
    ),
  );
}
