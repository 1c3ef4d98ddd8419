// Sorts a table.sortable by a cell's data-sort number, or else its text. Empty values sort last.
function getSortKey(cell) {
  const sortValue = cell.dataset.sort;
  if (sortValue === undefined) return cell.textContent.trim();
  return sortValue === "" ? null : Number(sortValue);
}

function sortTableByColumn(header) {
  const table = header.closest("table");
  const sign = header.getAttribute("aria-sort") === "ascending" ? -1 : 1;
  const collator = new Intl.Collator("en", { numeric: true });
  const rows = [...table.tBodies[0].rows].map((row) => [getSortKey(row.cells[header.cellIndex]), row]);
  rows.sort(([a], [b]) => {
    if (a === null || b === null) return (a === null) - (b === null);
    return sign * (typeof a === "number" ? a - b : collator.compare(a, b));
  });
  table.tBodies[0].append(...rows.map(([, row]) => row));
  for (const other of table.querySelectorAll("th")) other.removeAttribute("aria-sort");
  header.setAttribute("aria-sort", sign === 1 ? "ascending" : "descending");
}

for (const header of document.querySelectorAll("table.sortable thead th")) {
  const button = document.createElement("button");
  button.append(...header.childNodes);
  header.append(button);
  header.addEventListener("click", () => sortTableByColumn(header));
}

// Opens and returns the <details> element that contains the element `id`.
function expandDetails(id) {
  const section = document.getElementById(id)?.closest("details");
  if (section) section.open = true;
  return section;
}

expandDetails(location.hash.slice(1));
document.addEventListener("click", (event) => {
  const id = event.target.closest("a[href^='#']")?.getAttribute("href").slice(1);
  if (!id) return;
  // In an <iframe srcdoc>, the default action would resolve "#id" against the parent's URL.
  event.preventDefault();
  (expandDetails(id) ?? document.getElementById(id))?.scrollIntoView();
});

addEventListener("beforeprint", () => {
  for (const section of document.querySelectorAll("details.printed")) section.open = true;
});

// The paired difference of the two selected candidates, as `offab compare` gives it.
function initializeComparison(section) {
  const { candidates, uplifts, margins, isRelative, lowerIsBetter } = JSON.parse(section.dataset.pairs);
  const selects = [...section.querySelectorAll("select")];
  function formatUplift(value) {
    const decimals = value && Math.min(12, Math.max(1, -Math.floor(Math.log10(100 * Math.abs(value)))));
    const options = isRelative
      ? { style: "percent", minimumFractionDigits: decimals, maximumFractionDigits: decimals }
      : { maximumSignificantDigits: 3 };
    return value.toLocaleString("en", { signDisplay: "exceptZero", ...options });
  }
  function formatComparison() {
    const [i, j] = selects.map((select) => Number(select.value));
    const margin = i === j ? 0 : margins[Math.max(i, j)][Math.min(i, j)];
    if ([margin, uplifts[i], uplifts[j]].includes(null)) return "This log gives no interval for these two.";
    const difference = uplifts[i] - uplifts[j];
    const pair = [candidates[i], candidates[j]];
    const unreliable = pair.find((candidate) => candidate.isUnreliable);
    let conclusion = "The log can't tell them apart.";
    if (unreliable) conclusion = `The estimate of ${unreliable.name} is unreliable, so there is no winner.`;
    else if (Math.abs(difference) > margin) conclusion = pair[difference > 0 === lowerIsBetter ? 1 : 0].leadText;
    const verdicts = pair.map((candidate) => candidate.verdictText).join(" ");
    return `${formatUplift(difference)} (95% interval ${formatUplift(difference - margin)} to ${formatUplift(difference + margin)}). ${conclusion} ${verdicts}`;
  }
  const updateOutput = () => (section.querySelector("output").textContent = formatComparison());
  section.addEventListener("change", updateOutput);
  updateOutput();
}

document.querySelectorAll("[data-pairs]").forEach(initializeComparison);
