"use strict";
const byId = (id) => document.getElementById(id);
const report = JSON.parse(byId("report").textContent);
const rows = [...document.querySelectorAll("tr.feature")];
const dialog = document.querySelector("dialog");
const form = byId("filters");

// Strings become text nodes, so nothing from a certificate is ever read as markup.
function make(tag, properties, ...children) {
  const element = Object.assign(document.createElement(tag), properties);
  element.append(...children.flat().filter(Boolean));
  return element;
}

const buttonsOf = (row) => [...row.querySelectorAll("td:not([hidden]) button")];
const shownRows = () => rows.filter((row) => !row.hidden);

function setTabStop(button) {
  document.querySelector("td button[tabindex='0']")?.setAttribute("tabindex", -1);
  button?.setAttribute("tabindex", 0);
}

const plain = (text) => text.toLowerCase().replaceAll("_", " ");

function wordsOf(feature, cells) {
  const limits = cells.flatMap((cell) => cell.limits).flatMap((limit) => [...limit.tags, limit.reason, ...limit.cases]);
  const failures = cells.flatMap((cell) => cell.failures).flatMap((failure) => [failure.case, failure.message]);
  return plain([feature.name, feature.group, feature.description, ...limits, ...failures].join(" "));
}

const isCalled = (device, word) => plain(`${device.backend} ${device.description}`).split(/[^a-z0-9]+/).includes(word);
const namesDevice = (word) =>
  report.devices.some((device) => isCalled(device, word)) &&
  !report.features.some((feature) => plain(feature.name).split(" ").includes(word));

// "H100 vulkan" means one device, and "cuda vulkan" means both.
function searchedColumns(words) {
  const columns = [...report.devices.keys()];
  const exact = columns.filter((column) => words.every((word) => isCalled(report.devices[column], word)));
  return exact.length ? exact : columns.filter((column) => words.some((word) => isCalled(report.devices[column], word)));
}

function filter() {
  const settings = new FormData(form);
  const typed = settings.get("search").split(/\s+/).filter(Boolean).map(plain);
  const words = typed.filter((word) => !namesDevice(word));
  const statuses = settings.getAll("status");
  const picked = [settings.get("device"), settings.get("versus")].filter(Boolean).map(Number);
  const columns = picked.length ? picked : searchedColumns(typed.filter(namesDevice));
  for (const cell of document.querySelectorAll("[data-column]")) cell.hidden = !columns.includes(Number(cell.dataset.column));
  report.features.forEach((feature, index) => {
    const cells = columns.map((column) => feature.cells[column]);
    const found = cells.flatMap((cell) => [cell.status, ...cell.limits.map((limit) => limit.status)]);
    const text = wordsOf(feature, cells);
    const hasStatus = !statuses.length || statuses.some((status) => found.includes(status));
    const differs = !settings.has("only") || cells.some((cell) => cell.status !== cells[0].status);
    rows[index].hidden = !hasStatus || !differs || !words.every((word) => text.includes(word));
  });
  for (const body of document.querySelectorAll("tbody")) body.hidden = !body.querySelector(".feature:not([hidden])");
  const shown = shownRows();
  byId("shown").value = `${shown.length} of ${rows.length} features`;
  byId("nothing").hidden = shown.length > 0;
  setTabStop(shown[0] && buttonsOf(shown[0])[0]);
}

function describeLimit(limit, failures) {
  const citation = (name) => {
    const index = failures.findIndex((failure) => failure.case === name);
    return index < 0 ? make("p", {}, make("code", {}, name)) : make("button", { onclick: () => byId(`failure-${index}`).focus() }, name);
  };
  const tags = limit.tags.map((tag) => make("code", {}, tag));
  const heading = make("p", {}, make("strong", {}, limit.status), tags.length ? "for " : "", tags);
  return make("article", { className: limit.status }, heading, make("p", {}, limit.reason), limit.cases.map(citation));
}

function describeFailure(failure, index) {
  return make(
    "article",
    { className: "disabled", id: `failure-${index}`, tabIndex: -1 },
    make("p", {}, make("strong", {}, failure.outcome), make("code", {}, failure.case)),
    make("p", {}, failure.message),
    failure.stale && make("p", {}, "This is from an earlier driver or version, and has not been retested."),
    failure.repeat && make("pre", {}, failure.repeat),
  );
}

function describe(row, column) {
  const feature = report.features[row];
  const [cell, device] = [feature.cells[column], report.devices[column]];
  const section = (title, parts) => (parts.length ? [make("h3", {}, title), ...parts] : []);
  const facts = Object.entries({
    Device: device.description + (device.software ? " (software driver)" : ""),
    Driver: device.driver,
    Compiler: device.compiler,
    Tested: device.date,
    Cases: Object.entries(cell.counts).map(([outcome, count]) => `${count} ${outcome}`).join(", "),
    Speed: cell.rate && rows[row].cells[column + 1].querySelector(".figure").textContent,
  }).flatMap(([name, value]) => (value ? [make("dt", {}, name), make("dd", {}, value)] : []));
  byId("subject").textContent = `${feature.name} on ${device.label}`;
  byId("details").replaceChildren(
    make("p", {}, feature.description),
    make("p", { className: cell.status }, make("strong", {}, cell.status), byId(`meaning-${cell.status}`).textContent),
    ...section("Limits", cell.limits.map((limit) => describeLimit(limit, cell.failures))),
    ...section("Failing cases", cell.failures.map(describeFailure)),
    ...section("Evidence", [make("dl", {}, facts)]),
  );
  if (!dialog.open) dialog.showModal();
}

// The address holds the view: the form's fields, and the cell that is open.
function remember(cell, method = "pushState") {
  const fields = [...new FormData(form), ["cell", cell]].filter(([, value]) => value);
  const address = `#${new URLSearchParams(fields)}`;
  if (address !== (location.hash || "#")) history[method](null, "", address);
}

function restore() {
  const view = new URLSearchParams(location.hash.slice(1));
  for (const field of form.querySelectorAll("[name]")) {
    if (field.type === "checkbox") field.checked = view.getAll(field.name).includes(field.value);
    else field.value = view.get(field.name) ?? "";
  }
  filter();
  const [, column, name] = /^(\d+),(.*)$/s.exec(view.get("cell")) ?? [];
  const row = report.features.findIndex((feature) => feature.name === name);
  if (row >= 0 && report.devices[column]) describe(row, Number(column));
  else dialog.close();
}

function move(button, key) {
  const shown = shownRows();
  const row = shown.indexOf(button.closest("tr"));
  const column = buttonsOf(shown[row]).indexOf(button);
  const target = {
    ArrowUp: [row - 1, column],
    ArrowDown: [row + 1, column],
    ArrowLeft: [row, column - 1],
    ArrowRight: [row, column + 1],
    Home: [0, column],
    End: [shown.length - 1, column],
  }[key];
  if (target && shown[target[0]]) buttonsOf(shown[target[0]])[target[1]]?.focus();
  return Boolean(target);
}

const table = document.querySelector("table");
table.addEventListener("focusin", (event) => setTabStop(event.target));
table.addEventListener("keydown", (event) => {
  if (!event.altKey && !event.metaKey && move(event.target, event.key)) event.preventDefault();
});
table.addEventListener("click", (event) => {
  const cell = event.target.closest("td");
  if (!cell) return;
  const [row, column] = [rows.indexOf(cell.parentElement), Number(cell.dataset.column)];
  remember(`${column},${report.features[row].name}`);
  describe(row, column);
});
dialog.addEventListener("close", () => dialog.open || remember(null, "replaceState"));
dialog.addEventListener("click", (event) => {
  if (event.target === dialog && event.offsetX < 0) dialog.close();
});
document.addEventListener("keydown", (event) => {
  if (event.key === "/" && !dialog.open && event.target !== byId("search")) {
    event.preventDefault();
    byId("search").focus();
  }
});
form.addEventListener("input", (event) => {
  const typingOn = event.target.name === "search" && new URLSearchParams(location.hash.slice(1)).has("search");
  remember(null, typingOn ? "replaceState" : "pushState");
  filter();
});
form.addEventListener("submit", (event) => event.preventDefault());
addEventListener("popstate", restore);
restore();
