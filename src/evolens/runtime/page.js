// File and class names are user input, so all text is set through textContent.
const PAGE_SIZE = 200;
const MAX_RETRIES = 10;
const RETRY_DELAY_MS = 1000;
const REQUEST_TIMEOUT_MS = 120_000;
const OUTCOMES = ["pass", "reject", "unfamiliar", "classified", "error"];
const getElement = (id) => document.getElementById(id);

// The cards of each filter, oldest first. Only the newest `visibleLimit` are in the document.
const cardsByFilter = Object.fromEntries(["all", ...OUTCOMES].map((filter) => [filter, []]));
let activeFilter = "all";
let visibleLimit = PAGE_SIZE;
let queue = Promise.resolve();
let pendingCount = 0;

function appendElement(parent, tag, properties = {}) {
  return parent.appendChild(Object.assign(document.createElement(tag), properties));
}

// Show `form`, and resolve to the button that submits it.
function waitForSubmit(form) {
  form.hidden = false;
  form.querySelector("input, button").focus();
  return new Promise((resolve) => {
    form.onsubmit = (event) => {
      event.preventDefault();
      form.hidden = true;
      resolve(event.submitter);
    };
  });
}

// Resolve to the status and the JSON body. Status 0 means that Evolens did not answer.
async function postImage(file) {
  const token = getElement("token").value;
  try {
    const response = await fetch("predict?pictures=true", {
      method: "POST",
      body: file,
      headers: token ? { Authorization: `Bearer ${token}` } : {},
      signal: AbortSignal.timeout(REQUEST_TIMEOUT_MS),
    });
    const body = await response.json();
    return { status: body.top || body.error ? response.status : 0, body };
  } catch {
    return { status: 0 };
  }
}

// An outage pauses the queue until the user retries, so no file has to be dropped again.
async function requestVerdict(file) {
  for (let retryCount = 0; ; ) {
    try {
      await file.slice(0, 1).arrayBuffer();
    } catch {
      return { error: "Cannot read this file. If it is a directory, drop the files inside it." };
    }
    const { status, body } = await postImage(file);
    if (status === 401) {
      const prompt = getElement("token").value ? "Wrong token. Try again:" : "This server needs its token:";
      getElement("login-prompt").textContent = prompt;
      getElement("token").value = "";
      await waitForSubmit(getElement("login"));
    } else if (status === 503 && retryCount++ < MAX_RETRIES) {
      await new Promise((resolve) => setTimeout(resolve, RETRY_DELAY_MS));
    } else if ([0, 408, 503].includes(status)) {
      const cause = body?.error ?? "the server did not answer";
      getElement("outage-cause").textContent = `Paused at ${file.name}: ${cause}.`;
      const button = await waitForSubmit(getElement("outage"));
      if (button.id === "skip") return { error: `Skipped: ${cause}.` };
    } else {
      return body;
    }
  }
}

function getOutcome(result) {
  if (result.error) return "error";
  if (result.unfamiliar) return "unfamiliar";
  return { true: "pass", false: "reject", null: "classified" }[result.normal];
}

function createCard(fileName, result) {
  const card = getElement("card").content.firstElementChild.cloneNode(true);
  const select = (selector) => card.querySelector(selector);
  const outcome = getOutcome(result);
  // The class scores of an out-of-distribution frame are meaningless.
  const choices = ["error", "unfamiliar"].includes(outcome) ? [] : result.top;
  const heatmap = ["reject", "classified"].includes(outcome) ? result.heatmap : null;
  const getName = (label) => choices.find((choice) => choice.label === label)?.name ?? label;
  const evidenceNames = choices.length ? result.labels.map(getName) : [];
  const notes = [
    result.error,
    result.unfamiliar && "Unlike the training images, so it gets no class and does not pass. Check the part, the lighting and the camera.",
    heatmap && `Red to yellow marks the strongest evidence for “${evidenceNames.join("”, “")}”.`,
    choices[0]?.confidence < choices[1]?.confidence && "The decision rule overrode the likeliest class.",
  ];
  card.className = outcome;
  select(".verdict").textContent = outcome[0].toUpperCase() + outcome.slice(1);
  select(".label").textContent = evidenceNames.join(" + ") || (choices[0]?.name ?? "");
  select(".note").textContent = notes.filter(Boolean).join(" ");
  select(".file").textContent = fileName;
  select(".details").textContent = [
    choices.length && result.score !== null && `score ${result.score.toFixed(3)}`,
    typeof result.novelty === "number" && `novelty ${result.novelty.toFixed(2)}`,
    result.model && `model ${result.model}`,
  ].filter(Boolean).join(" · ");
  select(".regions").textContent = (choices.length ? result.regions : [])
    .map(({ label, box: [left, top, right, bottom] }) => `${getName(label)}: x ${left}–${right}, y ${top}–${bottom}`)
    .join("\n");
  for (const [src, caption] of [[result.frame, "Frame"], [heatmap, "Heat map"]]) {
    if (!src) continue;
    const figure = appendElement(select(".pictures"), "figure");
    appendElement(figure, "img", { src, alt: caption });
    appendElement(figure, "figcaption", { textContent: caption });
  }
  for (const choice of choices) {
    const row = appendElement(select("ol"), "li");
    const percentage = `${(100 * choice.confidence).toFixed(1)}%`;
    appendElement(row, "span", { textContent: choice.name });
    appendElement(row, "span", { textContent: percentage });
    appendElement(row, "span", { className: "bar" }).style.setProperty("--share", percentage);
  }
  return card;
}

function addResult(fileName, result) {
  const card = createCard(fileName, result);
  for (const filter of ["all", getOutcome(result)]) {
    cardsByFilter[filter].push(card);
    if (filter === activeFilter) getElement("results").prepend(card);
  }
  getElement("results").children[visibleLimit]?.remove();
  if (result.model) getElement("model").textContent = `model ${result.model}`;
}

function updateCounts() {
  for (const button of getElement("tally").children) {
    const cardCount = cardsByFilter[button.value].length;
    button.textContent = button.value === "all" ? `All ${cardCount}` : `${cardCount} ${button.value}`;
    button.hidden = cardCount === 0;
    button.ariaPressed = button.value === activeFilter;
  }
  const matchCount = cardsByFilter[activeFilter].length;
  getElement("progress").textContent = pendingCount ? `${pendingCount} waiting` : "";
  getElement("pagination").hidden = matchCount <= visibleLimit;
  getElement("shown-count").textContent = `Showing the newest ${visibleLimit} of ${matchCount}.`;
}

function showCards(filter, limit) {
  [activeFilter, visibleLimit] = [filter, limit];
  getElement("results").replaceChildren(...cardsByFilter[filter].slice(-limit).reverse());
  updateCounts();
}

// One request at a time, so that a large drop leaves server capacity for the production line.
function enqueueFiles(files) {
  pendingCount += files.length;
  updateCounts();
  for (const file of files) {
    queue = queue.then(async () => {
      addResult(file.name, await requestVerdict(file));
      pendingCount -= 1;
      updateCounts();
    });
  }
}

for (const filter of Object.keys(cardsByFilter)) {
  const onclick = () => showCards(filter === activeFilter ? "all" : filter, PAGE_SIZE);
  appendElement(getElement("tally"), "button", { value: filter, className: filter, hidden: true, onclick });
}
getElement("more").onclick = () => showCards(activeFilter, visibleLimit + PAGE_SIZE);
getElement("files").onchange = (event) => {
  enqueueFiles([...event.target.files]);
  event.target.value = "";
};
for (const type of ["dragover", "dragleave", "drop"]) {
  document.addEventListener(type, (event) => {
    event.preventDefault();
    document.body.classList.toggle("dragging", type === "dragover");
    if (type === "drop") enqueueFiles([...event.dataTransfer.files]);
  });
}
fetch("health")
  .then((response) => response.json())
  .then((health) => (getElement("model").textContent = `model ${health.model}`));
