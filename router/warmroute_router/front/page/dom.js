// Whatever comes from the router enters the page through here, as text and never as markup.

export const byId = (id) => document.getElementById(id);

export function element(tag, className, ...children) {
  const made = Object.assign(document.createElement(tag), { className });
  made.append(...children.filter(Boolean));
  return made;
}

export const cell = (className, ...children) => element("td", className, ...children);
export const number = (text, className = "") => cell(`number ${className}`, text);
export const remark = (text, className = "") => text && element("small", className, text);

// `shares` are fractions of its length, by the class that colours each.
export function bar(shares) {
  const parts = Object.entries(shares).map(([className, share]) => {
    const part = element("i", className);
    part.style.width = `${100 * (share || 0)}%`;
    return part;
  });
  return element("div", "bar", ...parts);
}

export function say(id, text) {
  if (byId(id).textContent !== text) byId(id).textContent = text;
  byId(id).hidden = !text;
}

// Each of `rows` is [key, ...cells]. Only cells that have changed are replaced, and a row in which text is selected
// outlasts its key, so that text can be copied under any traffic.
export function fill(id, rows, whenEmpty = "") {
  const body = byId(id);
  const headings = [...body.parentElement.tHead.rows[0].cells].map((heading) => heading.textContent);
  const wanted = new Map();
  for (const [key, ...cells] of rows.length ? rows : [["", cell("quiet", whenEmpty)]]) {
    cells.at(-1).colSpan = headings.length - cells.length + 1;
    if (cells.length === headings.length) cells.forEach((each, at) => (each.dataset.heading = headings[at]));
    wanted.set(wanted.has(key) ? `${key} ${wanted.size}` : key, cells);
  }
  const selection = getSelection();
  const shown = new Map();
  for (const row of [...body.rows]) {
    if (wanted.has(row.dataset.key)) shown.set(row.dataset.key, row);
    else if (selection.isCollapsed || !selection.containsNode(row, true)) row.remove();
  }
  let next = body.firstElementChild;
  for (const [key, cells] of wanted) {
    const row = shown.get(key) ?? element("tr", "");
    row.dataset.key = key;
    while (shown.has(key) && next && !wanted.has(next.dataset.key)) next = next.nextElementSibling;
    if (row === next) next = next.nextElementSibling;
    else body.insertBefore(row, next);
    renew(row, cells);
  }
}

// Gives a parent these children, and leaves alone those that it already has.
export function renew(parent, children) {
  if (parent.children.length !== children.length) return parent.replaceChildren(...children);
  children.forEach((child, at) => {
    if (!child.isEqualNode(parent.children[at])) parent.children[at].replaceWith(child);
  });
}
