const all = (selector, root = document) => [...root.querySelectorAll(selector)];

for (const button of all(".command button")) {
  button.addEventListener("click", () => {
    // navigator.clipboard is missing where a CI server gives the page over plain HTTP.
    getSelection().selectAllChildren(button.previousElementSibling);
    if (document.execCommand("copy")) button.textContent = "Copied";
  });
  button.addEventListener("blur", () => (button.textContent = "Copy"));
}

// A drawing keeps its size. One that is wider than the screen scrolls, and starts at its first box.
function centreDrawings(card) {
  for (const figure of card.open ? all("figure", card) : []) {
    const [frame, box] = [figure, figure.querySelector(".box")].map((each) => each.getBoundingClientRect());
    figure.scrollLeft += box.left + box.width / 2 - (frame.left + frame.width / 2);
  }
}
for (const card of all(".card")) {
  centreDrawings(card);
  card.addEventListener("toggle", () => centreDrawings(card));
}

const filter = document.getElementById("filter");
const textOf = (card) => all("summary > *, .why p, svg title", card).map((each) => each.textContent).join(" ").toLowerCase();
function applyFilter() {
  const words = filter.value.toLowerCase().split(/\s+/).filter(Boolean);
  const cards = all(".card");
  for (const card of cards) card.hidden = !words.every((word) => textOf(card).includes(word));
  for (const group of all(".cards")) group.hidden = words.length > 0 && !group.querySelector(".card:not([hidden])");
  const count = cards.filter((card) => !card.hidden).length;
  document.getElementById("matches").value = words.length ? `${count} of ${cards.length} shown` : "";
  document.getElementById("no-match").hidden = count > 0 || !words.length;
}
if (filter) {
  filter.addEventListener("input", applyFilter);
  // After Back, the browser fills the field in again without an event, once the page is shown.
  addEventListener("pageshow", () => setTimeout(applyFilter));
}

for (const heading of all(".sortable thead th")) {
  heading.addEventListener("click", () => {
    const table = heading.closest("table");
    const sign = heading.ariaSort === "ascending" ? -1 : 1;
    const key = (body) => body.rows[0].cells[heading.cellIndex].dataset.key;
    const compare = heading.cellIndex ? (a, b) => a - b : new Intl.Collator("en", { numeric: true }).compare;
    table.append(...[...table.tBodies].sort((a, b) => !key(a) - !key(b) || sign * compare(key(a), key(b))));
    for (const other of all("thead th", table)) other.ariaSort = null;
    heading.ariaSort = sign > 0 ? "ascending" : "descending";
  });
}
