// The sample browser.
const filters = byId("filters").elements, GROUPS_AT_ONCE = 10;
let followed = null;  // A prompt's hash, while it is followed across steps.

const chosenRun = () => runs[filters.run.value];
const allGroups = split => Object.entries(split.steps).flatMap(([step, groups]) => groups.map(lines => ({step, lines})));

function setOptions(select, options) {
  const before = select.value;
  select.replaceChildren(...options.map(([value, label]) => new Option(label ?? value, value)));
  if (options.some(([value]) => String(value) === before)) select.value = before;
}

function offerChoices() {
  const splits = Object.entries(chosenRun().samples).filter(([, split]) => Object.keys(split.steps).length);
  setOptions(filters.split, splits.map(([name]) => [name]));
  const split = chosenRun().samples[filters.split.value] ?? {steps: {}}, lines = allGroups(split).flatMap(group => group.lines);
  const withAll = values => [["", "all"], ...[...new Set(values)].filter(Boolean).map(value => [value])];
  setOptions(filters.step, withAll(Object.keys(split.steps).reverse()));
  setOptions(filters.source, withAll(lines.map(line => line.data_source).sort()));
  setOptions(filters.reason, withAll(lines.map(line => line.stop_reason).sort()));
}

function sessionsOf(lines) {
  const sessions = [];
  for (const line of lines.toSorted((a, b) => a.index - b.index)) (sessions[line.session] ??= []).push(line);
  return sessions.filter(Boolean);
}

function passes(outputs, prompt) {
  const {score, data_source, stop_reason} = outputs.at(-1), {source, reason, low, high} = filters;
  const words = filters.text.value.toLowerCase(), has = text => text.toLowerCase().includes(words);
  return (!source.value || data_source === source.value) && (!reason.value || stop_reason === reason.value)
    && (low.value === "" || (score !== null && score >= Number(low.value)))
    && (high.value === "" || (score !== null && score <= Number(high.value)))
    && (!words || has(prompt) || outputs.some(line => has(line.input) || line.parts.some(([text]) => has(text))));
}

function responseCard(outputs, prompt, mean) {
  const last = outputs.at(-1), gap = last.score === null ? 0 : last.score - mean;
  const side = gap > 1e-9 ? " above" : gap < -1e-9 ? " below" : "";
  const extras = Object.entries(last.extras).map(([name, value]) => `${name} ${typeof value === "number" ? figure(value) : value}`);
  const card = element("div", "response", element("b", `score${side}`, last.score === null ? "dropped" : figure(last.score)),
    element("small", "", [last.stop_reason, ...extras].filter(Boolean).join(" · ")));
  for (const line of outputs) {
    const label = `Output ${line.index + 1} of ${last.index + 1}`;
    if (line.prompt !== prompt) card.append(element("details", "", element("summary", "", `${label}: its own prompt`), element("pre", "prompt", line.input)));
    else if (outputs.length > 1) card.append(element("div", "", element("small", "", label)));
    const parts = line.parts.map(([text, isInserted]) => isInserted ? element("span", "inserted", text.trim()) : text);
    card.append(element("pre", "", ...(parts.length ? parts : [element("small", "", "(empty)")])));
  }
  for (const error of [last.error, last.reward_error].filter(Boolean)) card.append(element("pre", "error", error));
  return card;
}

function groupCard({step, lines, shown}) {
  const [first] = lines, scores = sessionsOf(lines).map(outputs => outputs.at(-1).score).filter(score => score !== null);
  const mean = scores.length ? scores.reduce((a, b) => a + b) / scores.length : null;
  const steps = new Set(allGroups(chosenRun().samples[filters.split.value]).filter(group => group.lines[0].prompt === first.prompt).map(group => group.step));
  const follow = element("button", "", followed === null ? `Follow this prompt across ${steps.size} steps` : "Back to all prompts");
  follow.hidden = steps.size < 2;
  follow.onclick = () => {
    followed = followed === null ? first.prompt : null;
    filters.step.value = "";
    showSamples();
    byId("samples").scrollIntoView();
  };
  const facts = [first.data_source, `mean score ${figure(mean)}`, first.gts !== null && `ground truth ${first.gts}`];
  return element("article", "card group",
    element("header", "", element("h3", "", `Step ${step}`), element("span", "", facts.filter(Boolean).join(" · ")), follow),
    element("pre", "prompt", first.input),
    element("div", "responses", ...shown.map(outputs => responseCard(outputs, first.prompt, mean))));
}

function describeSampling(split, groups) {
  const count = number => number.toLocaleString("en"), shown = groups.reduce((sum, group) => sum + group.lines.length, 0);
  const steps = count(Object.keys(split.steps).length);
  return `This page holds ${count(shown)} outputs, from ` + (split.dumps
    ? `${steps} of the ${count(split.stored_steps)} steps in ${split.dumps}, which have ${count(split.lines)}. `
    : `${steps} steps of the excerpt that the run keeps. `)
    + `Each step gives its best and its worst group, and a few prompts picked by a hash of their text, with up to `
    + `${report.limits.sessions} sessions each. Filters see only these. Validation prompts recur, and can be followed across steps. Shaded text came from a tool or the template.`
    + (split.unreadable ? ` ${count(split.unreadable)} line(s) could not be read.` : "");
}

function showSamples() {
  offerChoices();
  const split = chosenRun().samples[filters.split.value], list = byId("groups");
  list.replaceChildren();
  byId("sampled").textContent = split ? describeSampling(split, allGroups(split)) : "This run has no samples.";
  if (!split) return;
  const groups = allGroups(split)
    .filter(({step, lines}) => (!filters.step.value || step === filters.step.value) && (followed ?? lines[0].prompt) === lines[0].prompt)
    .map(group => ({...group, shown: sessionsOf(group.lines).filter(outputs => passes(outputs, group.lines[0].input))})).filter(group => group.shown.length)
    .sort((a, b) => followed === null ? b.step - a.step : a.step - b.step);
  if (!groups.length) {
    followed = null;
    list.append(element("p", "card", "No sample on this page passes these filters."));
  }
  const more = element("button");
  more.onclick = () => {
    more.remove();
    list.append(...groups.splice(0, GROUPS_AT_ONCE).map(groupCard));
    more.textContent = `Show more (${groups.length} groups left)`;
    if (groups.length) list.append(more);
  };
  more.onclick();
}

setOptions(filters.run, runs.map((run, index) => [index, run.name]));
filters.run.parentElement.hidden = !compares;
byId("filters").oninput = byId("filters").onchange = event => {
  if (event.type === "input" || event.target.tagName === "SELECT") showSamples();
};
byId("filters").onsubmit = event => event.preventDefault();
showSamples();
