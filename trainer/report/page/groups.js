// A group's card: its prompt, and its sessions side by side. `search` has the words to mark on each side.

// A long text scrolls inside its box, so the box starts at the first mark.
const firstMarks = new ResizeObserver(entries => {
  for (const {target: box} of entries) {
    box.scrollTop = box.querySelector("mark").offsetTop - box.clientHeight / 2;
    firstMarks.unobserve(box);
  }
});

function textBox(className, pieces) {
  const box = element("pre", className, ...pieces);
  if (box.querySelector("mark")) firstMarks.observe(box);
  return box;
}

// An image that the page does not hold stands by its name.
function imagesOf(names, thumbnails) {
  const imageOf = name => Object.hasOwn(thumbnails, name)
    ? Object.assign(element("img"), {src: thumbnails[name], alt: name, title: name})
    : element("small", "", name);
  return names.length ? element("div", "images", ...names.map(imageOf)) : "";
}

function responseBox(line, words) {
  if (!line.parts.length) return element("pre", "", element("small", "", "(empty)"));
  const pieces = line.parts.flatMap(([text, kind]) =>
    kind === "inserted" ? element("span", kind, ...marked(text.trim(), words)) : marked(text, words));
  return textBox("", pieces);
}

function dialogueOf({messages}, words) {
  const messageOf = ([text, sender]) => element("div", sender === "assistant" ? "message" : "message inserted",
    element("small", "", sender), textBox("", marked(text, words)));
  return element("details", "dialogue", element("summary", "", "As messages"), ...messages.map(messageOf));
}

function ownPrompt(line, label, words, thumbnails) {
  const summary = element("summary", "", `${label}: its own prompt`);
  const details = element("details", "", summary,
    imagesOf(line.prompt_images, thumbnails), textBox("prompt", marked(line.input, words)));
  details.open = Boolean(details.querySelector("mark"));
  return details;
}

function scoreOf({score, reward_applies}, mean) {
  if (score === null) return element("b", "score", reward_applies === false ? "no reward applies" : "dropped");
  const node = element("b", "score", figure(score));
  node.classList.toggle("above", score - mean > 1e-9);
  node.classList.toggle("below", score - mean < -1e-9);
  return node;
}

// Dumps of format 1 have no counts.
function tokensOf({response_tokens, sampled_tokens}) {
  if (response_tokens === null) return null;
  const all = counted(response_tokens, "token");
  return sampled_tokens === response_tokens ? all : `${all}, ${count(sampled_tokens)} sampled`;
}

function outputFacts(line) {
  return facts(line.advantage !== null && `advantage ${figure(line.advantage)}`, tokensOf(line));
}

function sessionFacts(outputs) {
  const last = outputs.at(-1);
  const extras = Object.entries(last.extras)
    .map(([name, value]) => `${name} ${typeof value === "number" ? figure(value) : value}`);
  return facts(last.stop_reason, outputs.length === 1 && outputFacts(last), ...extras);
}

function sessionCard(outputs, group, mean, search) {
  const last = outputs.at(-1);
  const card = element("div", "response", scoreOf(last, mean), element("small", "", sessionFacts(outputs)));
  for (const line of outputs) {
    const label = facts(`Output ${line.index + 1} of ${last.index + 1}`, outputs.length > 1 && outputFacts(line));
    if (line.prompt !== group.first.prompt) card.append(ownPrompt(line, label, search.prompt, group.thumbnails));
    else if (outputs.length > 1) card.append(element("div", "", element("small", "", label)));
    card.append(responseBox(line, search.response), imagesOf(line.response_images, group.thumbnails));
  }
  if (last.messages.length) card.append(dialogueOf(last, search.response));
  for (const error of [last.error, last.reward_error]) {
    if (error) card.append(element("pre", "error", error));
  }
  return card;
}

function groupCard(group, shown, search, button) {
  const {data_source, row, gts, input, prompt_tokens} = group.first;
  const scores = group.sessions.map(outputs => outputs.at(-1).score).filter(score => score !== null);
  const mean = scores.length ? scores.reduce((a, b) => a + b) / scores.length : null;
  const about = facts(data_source, row, prompt_tokens && counted(prompt_tokens, "prompt token"),
    `mean score ${figure(mean)}`, gts !== null && `ground truth ${gts}`);
  return element("article", "card group",
    element("header", "", element("h3", "", `Step ${group.step}`), element("span", "", about), button),
    imagesOf(group.first.prompt_images, group.thumbnails),
    textBox("prompt", marked(input, search.prompt)),
    element("div", "responses", ...shown.map(outputs => sessionCard(outputs, group, mean, search))));
}
