// Sorting and filtering of tables. Text from a profile is only ever assigned to textContent.

const MIN_FILTER_ROWS = 6;

function createElement(tag, properties = {}, ...children) {
  const element = Object.assign(document.createElement(tag), properties);
  element.append(...children);
  return element;
}

function createButton(label, onclick, properties = {}) {
  return createElement("button", { type: "button", onclick, ...properties }, label);
}

/** Return a number or a string to sort by, or null for a missing value. */
function getSortKey(cell) {
  if (!cell.classList.contains("number")) return cell.textContent;
  const key = parseFloat(cell.dataset.value);
  return Number.isNaN(key) ? null : key;
}

function enhanceTable(container) {
  const table = container.querySelector("table");
  const originalRows = [...table.tBodies[0].rows];
  const rowLimit = originalRows.filter((row) => !row.hidden).length;
  const totalCount = Number(container.dataset.rowCount);
  const status = container.nextElementSibling;
  const collator = new Intl.Collator("en", { numeric: true });
  let rows = originalRows;
  let isExpanded = false;

  const filter = createElement("input", { type: "search", placeholder: "Filter rows", ariaLabel: "Filter rows" });
  const expandButton = createButton("Show more", () => { isExpanded = true; updateRows(); });

  function updateRows() {
    const query = filter.value.trim().toLowerCase();
    const matches = rows.filter((row) =>
      [...row.cells].some((cell) => (cell.title || cell.textContent).toLowerCase().includes(query)
        || cell.textContent.toLowerCase().includes(query)));
    const visible = new Set(isExpanded ? matches : matches.slice(0, rowLimit));
    for (const row of rows) row.hidden = !visible.has(row);
    table.tBodies[0].append(...rows);
    let text = visible.size < totalCount ? `${visible.size} of ${totalCount.toLocaleString("en")} rows.` : "";
    if (rows.length < totalCount) text += ` Sorting and filtering cover the first ${rows.length}.`;
    status.replaceChildren(text, " ", ...(visible.size < matches.length ? [expandButton] : []));
  }

  function sortRows(header) {
    // Clicks cycle through the two directions and the original order. Numbers start descending.
    const cycle = header.classList.contains("number") ? ["descending", "ascending"] : ["ascending", "descending"];
    const direction = cycle[cycle.indexOf(header.ariaSort) + 1] ?? null;
    for (const other of table.tHead.rows[0].cells) other.ariaSort = null;
    header.ariaSort = direction;
    const sign = direction === "ascending" ? 1 : -1;
    rows = !direction ? originalRows : [...originalRows].sort((first, second) => {
      const [a, b] = [first, second].map((row) => getSortKey(row.cells[header.cellIndex]));
      if (a === null || b === null) return (a === null) - (b === null);
      return sign * (typeof a === "number" ? a - b : collator.compare(a, b));
    });
    updateRows();
  }

  if (rows.length > 1 && !container.classList.contains("tree")) {
    container.classList.add("sortable");
    for (const header of table.tHead.rows[0].cells) {
      if (header.textContent) header.replaceChildren(createButton(header.textContent, () => sortRows(header)));
    }
  }
  if (rows.length >= MIN_FILTER_ROWS) {
    filter.oninput = updateRows;
    container.before(createElement("div", { className: "toolbar" }, filter));
  }
  if (rows.length > rowLimit) updateRows();
}

document.querySelectorAll(".table").forEach(enhanceTable);

// In a notebook's iframe, a fragment link would navigate to the notebook's own URL.
document.addEventListener("click", (event) => {
  const link = event.target.closest("a[href^='#']");
  if (!link || location.protocol !== "about:") return;
  event.preventDefault();
  document.getElementById(link.getAttribute("href").slice(1)).scrollIntoView();
});
