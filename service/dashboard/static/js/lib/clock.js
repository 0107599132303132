// The server's time. Ages are measured by it, because the browser's clock may be wrong.

let offset = 0;

export const secondsSince = (time) => (Date.now() + offset - new Date(time)) / 1000;

/** `date` is an answer's Date header, which is exact only to a second or two. */
export function setClock(date) {
  const difference = Date.parse(date) - Date.now();
  offset = Math.abs(difference) > 3000 ? difference : 0;
}
