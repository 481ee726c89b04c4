// The labeling page. `labeling_page.py` writes `data`. Names reach the DOM only as text.

const getElement = (id) => document.getElementById(id);
const data = JSON.parse(getElement("data").textContent);
const { images } = data;
const formulaPattern = new RegExp(data.formulaPattern, "s");
const modelClassNames = new Set(data.classNames);

const SKIPPED = "";
const NUM_KEYS = 9;
// The model cannot rank a class that was created on this page, so some keys are reserved.
const MIN_NEW_CLASS_KEYS = 3;

// `edits` is the undo log of [image index, label]. An image's last edit is its label.
let state = loadState() ?? { edits: [], index: 0, savedTable: null };
let isStorageAvailable = true;

function loadState() {
  try {
    return JSON.parse(localStorage.getItem(data.storageKey));
  } catch {
    return null; // storeState reports that storage is blocked.
  }
}

function storeState() {
  try {
    localStorage.setItem(data.storageKey, JSON.stringify(state));
  } catch {
    isStorageAvailable = false;
  }
}

/** Returns a Map from image index to class name or SKIPPED. */
function getLabels() {
  return new Map(state.edits);
}

function listNewClassNames(labels) {
  return [...new Set(labels.values())].filter((n) => n !== SKIPPED && !modelClassNames.has(n));
}

function listClassNames() {
  return [...data.classNames, ...listNewClassNames(getLabels())];
}

/** Returns the classes for the number keys as {name, thumbnail}, likeliest first. */
function listChoices() {
  const labels = getLabels();
  const { predictions, neighbors } = images[state.index];
  const exampleIndices = new Map();
  for (const index of [...neighbors, ...labels.keys()]) {
    const name = labels.get(index);
    if (name && !modelClassNames.has(name) && !exampleIndices.has(name)) {
      exampleIndices.set(name, index);
    }
  }
  const newChoices = [...exampleIndices]
    .slice(0, Math.max(MIN_NEW_CLASS_KEYS, NUM_KEYS - predictions.length))
    .map(([name, index]) => ({ name, thumbnail: images[index].thumbnail }));
  const modelChoices = predictions
    .slice(0, NUM_KEYS - newChoices.length)
    .map((classIndex) => ({
      name: data.classNames[classIndex],
      thumbnail: data.classThumbnails[classIndex],
    }));
  return [...modelChoices, ...newChoices];
}

function formatCell(text) {
  const escaped = formulaPattern.test(text) ? `'${text}` : text;
  return /[",\r\n]/.test(escaped) ? `"${escaped.replaceAll('"', '""')}"` : escaped;
}

/** Returns the CSV rows of the images that are labeled or skipped. */
function formatNewRows() {
  const labels = getLabels();
  return formatRows(
    images.flatMap(({ row }, index) => (labels.has(index) ? [row.with(1, labels.get(index))] : [])),
  );
}

function formatRows(rows) {
  return rows.map((row) => `${row.map(formatCell).join(",")}\r\n`).join("");
}

function hasUnsavedEdits() {
  return formatNewRows() !== (state.savedTable ?? "");
}

function saveTable() {
  state.savedTable = formatNewRows();
  const table = new Blob([formatRows(data.leadingRows), state.savedTable], { type: "text/csv" });
  createElement("a", { href: URL.createObjectURL(table), download: data.tableName }).click();
  showImage(
    state.index,
    `Downloaded ${data.tableName}. Use it as data.path, or as the next round's --labeled.`,
  );
}

function assignLabel(label) {
  state.edits.push([state.index, label]);
  const labels = getLabels();
  const pending = [...images.keys()].filter((index) => !labels.has(index));
  const message = `Image ${state.index + 1}: ${label === SKIPPED ? "skipped" : label}`;
  showImage(
    pending.find((index) => index > state.index) ?? pending[0] ?? state.index,
    pending.length ? message : "All images are done. Save the table.",
  );
}

function submitClassName(event) {
  event.preventDefault();
  const input = getElement("class-name");
  const typedName = input.value.normalize("NFC").trim().replaceAll(/\s+/g, " ");
  const lowercaseName = typedName.toLowerCase();
  const classNames = listClassNames();
  // The table reader refuses labels that differ only in letter case.
  const existingName =
    classNames.find((name) => name === typedName) ??
    classNames.find((name) => name.toLowerCase() === lowercaseName);
  if (!existingName && (typedName === "None" || data.missingLabelWords.includes(lowercaseName))) {
    getElement("message").textContent =
      `In a table, “${typedName}” may mean a missing label. Use another name, or skip the image.`;
  } else if (typedName) {
    input.value = "";
    input.blur();
    assignLabel(existingName ?? typedName);
  }
}

function undoEdit() {
  const edit = state.edits.pop();
  if (edit) showImage(edit[0], `Undid the last change to image ${edit[0] + 1}.`);
}

function showImage(index, message = "") {
  state.index = Math.min(Math.max(index, 0), images.length - 1);
  storeState();
  renderPage(message);
}

function createElement(tagName, properties, ...children) {
  const element = Object.assign(document.createElement(tagName), properties);
  element.append(...children);
  return element;
}

function createChoiceButton({ name, thumbnail }, keyIndex) {
  return createElement(
    "button",
    { onclick: () => assignLabel(name), ariaPressed: getLabels().get(state.index) === name },
    createElement("kbd", {}, keyIndex + 1),
    ...(thumbnail ? [createElement("img", { src: thumbnail, alt: "" })] : []),
    createElement("span", { className: "class-name" }, name),
  );
}

function renderPage(message) {
  const labels = getLabels();
  const image = images[state.index];
  const choices = listChoices();
  const skippedCount = [...labels.values()].filter((label) => label === SKIPPED).length;
  const texts = {
    position: `Image ${state.index + 1} of ${images.length}`,
    counts: `${labels.size - skippedCount} labeled, ${skippedCount} skipped`,
    path: image.row[0],
    message: message || (choices.length ? "" : "Press N and type this image's class."),
    "save-state": !isStorageAvailable
      ? "Browser storage is unavailable: save before you leave."
      : hasUnsavedEdits()
        ? "Table not saved yet"
        : "",
  };
  for (const [id, text] of Object.entries(texts)) getElement(id).textContent = text;
  getElement("progress").value = labels.size;
  getElement("undo").disabled = !state.edits.length;
  getElement("image").src = image.preview;
  getElement("viewport").classList.remove("zoomed");
  getElement("choices").replaceChildren(...choices.map(createChoiceButton));
  getElement("class-names").replaceChildren(
    ...listClassNames().map((value) => createElement("option", { value })),
  );
  const filmstripButtons = [...getElement("filmstrip").children];
  filmstripButtons.forEach((button, index) => {
    const isSkipped = labels.get(index) === SKIPPED;
    button.ariaCurrent = index === state.index;
    button.classList.toggle("skipped", isSkipped);
    button.title = button.lastChild.textContent = isSkipped ? "skipped" : (labels.get(index) ?? "");
  });
  const { offsetLeft } = filmstripButtons[state.index];
  getElement("filmstrip").scrollLeft = offsetLeft - getElement("filmstrip").clientWidth / 2;
}

function toggleZoom() {
  getElement("viewport").classList.toggle("zoomed");
}

/** Makes the point under the pointer the fixed point of the zoom, so that moving it pans. */
function moveZoomOrigin({ clientX, clientY }) {
  const { left, top } = getElement("viewport").getBoundingClientRect();
  getElement("image").style.transformOrigin = `${clientX - left}px ${clientY - top}px`;
}

const buttonHandlers = {
  save: saveTable,
  skip: () => assignLabel(SKIPPED),
  undo: undoEdit,
  zoom: toggleZoom,
  viewport: toggleZoom,
  previous: () => showImage(state.index - 1),
  next: () => showImage(state.index + 1),
};
const keyHandlers = {
  s: buttonHandlers.skip,
  u: undoEdit,
  z: toggleZoom,
  n: () => getElement("class-name").focus(),
  arrowleft: buttonHandlers.previous,
  arrowright: buttonHandlers.next,
};

function findKeyHandler(event) {
  const key = event.key?.toLowerCase();
  const hasControl = event.ctrlKey || event.metaKey;
  if (hasControl && key === "s") return saveTable;
  if (event.target === getElement("class-name")) {
    return key === "escape" ? () => event.target.blur() : undefined;
  }
  if (hasControl || event.altKey) return hasControl && key === "z" ? undoEdit : undefined;
  // The physical key counts, because some layouts need Shift for digits.
  const digit = /^(?:Digit)?([1-9])$/.exec(event.code.startsWith("Digit") ? event.code : key)?.[1];
  return digit ? () => getElement("choices").children[digit - 1]?.click() : keyHandlers[key];
}

addEventListener("keydown", (event) => {
  const handler = findKeyHandler(event);
  if (!handler) return;
  event.preventDefault();
  // A key that is held down must not label images unseen.
  if (!event.repeat || event.key.startsWith("Arrow")) handler();
});
// Without this, a second tab would overwrite the edits of the first.
addEventListener("storage", ({ key }) => {
  if (key !== data.storageKey) return;
  state = loadState() ?? state;
  renderPage("");
});
addEventListener("beforeunload", (event) => {
  if (!isStorageAvailable && hasUnsavedEdits()) event.preventDefault();
});
for (const [id, handler] of Object.entries(buttonHandlers)) getElement(id).onclick = handler;
getElement("viewport").onpointermove = moveZoomOrigin;
getElement("class-form").onsubmit = submitClassName;
images.forEach(({ thumbnail }, index) => {
  getElement("filmstrip").append(
    createElement(
      "button",
      { onclick: () => showImage(index), ariaLabel: `Image ${index + 1}`, tabIndex: -1 },
      createElement("img", { src: thumbnail, alt: "" }),
      createElement("span", {}),
    ),
  );
});
showImage(state.index);
