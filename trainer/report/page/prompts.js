// The ledger's summary: how many training prompts are always, never and newly solved, and some of each.

const KINDS = {
  always: "Always solved", sometimes: "Sometimes solved", newly: "Newly solved", never: "Never solved",
  unscored: "Not scored",
};
const LISTED_KINDS = ["never", "always", "newly"];
const ledgerRuns = runs.filter(run => run.prompts?.sources.length);

function shareBar({counts}) {
  const bar = element("div", "shares");
  for (const kind of Object.keys(KINDS)) {
    const part = element("i", kind);
    part.style.flexGrow = counts[kind];
    bar.append(part);
  }
  return bar;
}

function countsRow(source) {
  const withShare = number => number ? `${count(number)} (${percent(number / source.drawn)})` : "0";
  const counts = Object.keys(KINDS).map(kind => withShare(source.counts[kind]));
  return [source.name, `${count(source.drawn)} of ${count(source.rows)}`, shareBar(source), ...counts];
}

function countsCard(run) {
  const {error, step, sources, sources_left_out} = run.prompts;
  if (error) return element("p", "card error", ofRun(run, error));
  const kinds = Object.entries(KINDS).map(([kind, name]) => [element("i", `dot ${kind}`), name]);
  return element("div", "card table counts",
    element("h3", "", ofRun(run, `The prompts drawn up to step ${step}`)),
    table(["Data source", "Drawn", "", ...kinds], sources.map(countsRow)),
    sources_left_out > 0 && element("p", "note", `${counted(sources_left_out, "smaller source")} left out.`));
}

function exampleRow(example) {
  return [
    promptCell(example.prompt, example.row), example.ground_truth, count(example.draws),
    `${figure(example.first_score)} → ${figure(example.last_score)}`, count(example.last_step),
  ];
}

function showExamples() {
  const {ledger, origin, solved} = byId("example-choice").elements;
  offer(ledger, ledgerRuns.map((run, index) => [index, run.name]));
  ledger.parentElement.hidden = !compares;
  const {sources} = ledgerRuns[ledger.value].prompts;
  offer(origin, sources.map(source => [source.name, source.name]));
  const source = sources[origin.selectedIndex];
  const kinds = LISTED_KINDS.toSorted((a, b) => !source.counts[a] - !source.counts[b]);  // Empty ones come last.
  offer(solved, kinds.map(kind => [kind, `${KINDS[kind]} (${count(source.counts[kind])})`]));

  const examples = source.examples[solved.value];
  const headings = ["Prompt", "Ground truth", "Draws", "First and latest score", "Latest step"];
  const about = `${examples.length} of ${count(source.counts[solved.value])}, the most drawn first. `
    + `A session counts as solved if its mark is above ${figure(source.solved_above)}. `
    + "The run's ledger.parquet has every prompt.";
  byId("examples").replaceChildren(element("div", "card table",
    element("p", "note", about), examples.length > 0 && table(headings, examples.map(exampleRow))));
}

function showPrompts() {
  byId("counts").append(...runs.filter(run => run.prompts).map(countsCard));
  byId("example-choice").hidden = !ledgerRuns.length;
  if (ledgerRuns.length) watch(byId("example-choice"), showExamples);
}
