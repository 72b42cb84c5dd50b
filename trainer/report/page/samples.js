// The sample browser: which groups and sessions the filters let through, or the prompt that is followed.

const GROUPS_AT_ONCE = 10;
const filters = byId("filters").elements;

// A session is the list of its outputs.
function sessionsOf(lines) {
  const sessions = [];
  for (const line of lines.toSorted((a, b) => a.index - b.index)) {
    sessions[line.session] ??= [];
    sessions[line.session].push(line);
  }
  return sessions.filter(Boolean);
}

// In the order of their steps.
function groupsOf(split) {
  return Object.entries(split?.steps ?? {}).flatMap(([step, groups]) =>
    groups.map(lines => ({step, first: lines[0], sessions: sessionsOf(lines), thumbnails: split.thumbnails})));
}

function offerSplit() {
  offer(filters.run, runs.map((run, index) => [index, run.name]));
  filters.run.parentElement.hidden = !compares;
  const {samples} = runs[filters.run.value];
  const names = Object.keys(samples).filter(name => Object.keys(samples[name].steps).length);
  offer(filters.split, names.map(name => [name, name]));
  return samples[filters.split.value];
}

// As the metrics name it, without a failure's detail.
const reasonOf = ({stop_reason}) => stop_reason?.replace(/^env_error:.*/s, "env_error");

function offerFilters(groups) {
  const endings = groups.flatMap(group => group.sessions).map(outputs => outputs.at(-1));
  const withAll = values => [["", "all"], ...[...new Set(values)].filter(Boolean).map(value => [value, value])];
  offer(filters.step, withAll(groups.map(group => group.step).reverse()));
  offer(filters.source, withAll(endings.map(line => line.data_source).sort()));
  offer(filters.reason, withAll(endings.map(reasonOf).sort()));
  offer(filters.within, [["", "prompt or response"], ["prompt", "prompt"], ["response", "response"]]);
}

// The words to look for on each side.
function searched() {
  const {text, within} = filters;
  return {prompt: within.value === "response" ? "" : text.value, response: within.value === "prompt" ? "" : text.value};
}

function hasText(outputs, group) {
  if (!filters.text.value) return true;
  const search = searched();
  const has = (texts, words) => Boolean(words) && texts.some(text => patternOf(words).test(text));
  const prompts = [group.first, ...outputs].map(line => line.input);
  const responses = outputs.flatMap(line => line.parts).map(([text]) => text);
  return has(prompts, search.prompt) || has(responses, search.response);
}

function passes(outputs, group) {
  const {score, data_source} = outputs.at(-1);
  const {step, source, reason, low, high} = filters;
  if (step.value && step.value !== group.step) return false;
  if (source.value && source.value !== data_source) return false;
  if (reason.value && reason.value !== reasonOf(outputs.at(-1))) return false;
  if (low.value && (score === null || score < Number(low.value))) return false;
  if (high.value && (score === null || score > Number(high.value))) return false;
  return hasText(outputs, group);
}

function sessionsOutOf(passing, groups) {
  const shown = passing.flatMap(group => group.shown).length;
  return `${count(shown)} of ${counted(groups.flatMap(group => group.sessions).length, "session")}`;
}

function narrowed(groups, test) {
  return groups
    .map(group => ({...group, shown: group.sessions.filter(outputs => test(outputs, group))}))
    .filter(group => group.shown.length);
}

function follow(prompt) {
  choose("follow", prompt);
  showSamples();
  moveFocusTo(byId("sample-count"));
  byId("samples").scrollIntoView();
}

function followButton(group, groups) {
  const steps = new Set(groups.filter(other => other.first.prompt === group.first.prompt).map(other => other.step));
  if (steps.size < 2) return null;
  const button = element("button", "", `Follow this prompt across ${steps.size} steps`);
  button.onclick = () => follow(group.first.prompt);
  return button;
}

function showFiltered(groups) {
  const passing = narrowed(groups, passes).sort((a, b) => b.step - a.step);
  byId("sample-count").textContent = `${sessionsOutOf(passing, groups)}, in ${counted(passing.length, "group")}.`;
  const cardOf = group => groupCard(group, group.shown, searched(), followButton(group, groups));
  showInPortions(byId("groups"), passing, cardOf, GROUPS_AT_ONCE);
}

// No filter hides a step of a followed prompt. A search only marks and counts.
function showFollowed(groups) {
  const own = groups.filter(group => String(group.first.prompt) === chosen("follow"));
  const steps = new Set(own.map(group => group.step));
  byId("sample-count").textContent = `Following one prompt across ${counted(steps.size, "step")}.`;
  if (filters.text.value) byId("sample-count").append(` The text is in ${sessionsOutOf(narrowed(own, hasText), own)}.`);
  showInPortions(byId("groups"), own, group => groupCard(group, group.sessions, searched(), null), own.length);
}

function aboutSampling(split, groups) {
  const outputs = groups.flatMap(group => group.sessions.flat()).length;
  const steps = Object.keys(split.steps).length;
  const origin = split.dumps
    ? `${steps} of the ${count(split.stored_steps)} steps in ${split.dumps}, which have ${count(split.lines)}`
    : `${counted(steps, "step")} of the excerpt that the run keeps`;
  const sentences = [
    `This page holds ${counted(outputs, "output")}, from ${origin}.`,
    "Each step gives its best and its worst group, and a few prompts picked by a hash of their text,",
    `with up to ${report.limits.sessions} sessions each. Filters see only these.`,
    "Shaded text came from a tool or the template.",
  ];
  if (split.unreadable) sentences.push(`${counted(split.unreadable, "line")} could not be read.`);
  return sentences.join(" ");
}

function showSamples() {
  const split = offerSplit();
  const groups = groupsOf(split);
  const isFollowing = Boolean(chosen("follow"));
  offerFilters(groups);
  for (const name of ["step", "source", "reason", "low", "high"]) filters[name].disabled = isFollowing;
  byId("unfollow").hidden = !isFollowing;
  byId("sampled").textContent = split ? aboutSampling(split, groups) : "This run has no samples.";
  if (isFollowing) showFollowed(groups);
  else showFiltered(groups);
}

byId("unfollow").onclick = () => follow("");
