// What trainer.evaluate found: each step's figures, and the paired comparisons with the prompts that changed.

const signed = value => value > 0 ? `+${figure(value)}` : figure(value);

function estimateCell({value, low, high}, written = figure) {
  return [element("b", "", written(value)), " ", element("small", "", `${written(low)} to ${written(high)}`)];
}

function leftOutNote({left_out}, noun) {
  return left_out > 0 && element("p", "note", `The files in evaluations/ have ${counted(left_out, `more ${noun}`)}.`);
}

function figuresCard(rows) {
  const statistics = [...new Set(rows.shown.flatMap(row => Object.keys(row.statistics)))];
  const cellsOf = row => [
    row.source, row.variable, row.step === 0 ? "0 (base)" : row.step, count(row.prompts),
    ...statistics.map(name => row.statistics[name] ? estimateCell(row.statistics[name]) : ""),
  ];
  return element("div", "card table figures",
    table(["Data source", "Variable", "Step", "Prompts", ...statistics], rows.shown.map(cellsOf)),
    leftOutNote(rows, "row"));
}

// Only an interval without zero says which is better.
function verdict({low, high}) {
  if (low > 0) return element("span", "above", "higher");
  if (high < 0) return element("span", "below", "lower");
  return element("small", "", "could be chance");
}

function differenceRow(difference) {
  const {source, variable, statistic, prompts, before, after} = difference;
  const sides = `${figure(before)} → ${figure(after)}`;
  const change = estimateCell(difference, signed);
  return [source, `${variable}/${statistic}`, count(prompts), sides, change, verdict(difference)];
}

function changedPrompts(way, total, changes) {
  const cellsOf = ({prompt, row, source, truth, before, after}) =>
    [`${figure(before)} → ${figure(after)}`, promptCell(prompt, facts(source, row, truth && `ground truth ${truth}`))];
  const largest = changes.length < total && `: the ${changes.length} largest changes`;
  return element("details", way,
    element("summary", "", `${counted(total, "prompt")} got ${way}`, largest),
    total > 0 && table(["Score", "Prompt"], changes.map(cellsOf)));
}

function comparisonCard(comparison) {
  const {before, after, notes, differences} = comparison;
  const headings = ["Data source", "Statistic", "Prompts", "Before and after", "Paired difference", ""];
  return element("div", "card table comparison",
    element("h3", "", `From ${before} to ${after}`),
    ...notes.map(note => element("p", "note", note)),
    element("div", "figures", table(headings, differences.shown.map(differenceRow))),
    leftOutNote(differences, "row"),
    changedPrompts("better", comparison.better_count, comparison.better),
    changedPrompts("worse", comparison.worse_count, comparison.worse),
    element("p", "note", `The evaluation's ${comparison.changes_file} has every change.`));
}

function evaluationBlock(run, evaluation, isLatest) {
  const {number, target, created, data, description, charts, rows, comparisons} = evaluation;
  const title = element("b", "", ofRun(run, `Evaluation ${number}`));
  const block = element("details", "evaluation",
    element("summary", "", title, " · ", facts(target, data.join(", "), description, created)),
    element("div", "charts", ...charts.map(chartCard)),
    rows.shown.length > 0 && figuresCard(rows),
    ...comparisons.shown.map(comparisonCard),
    leftOutNote(comparisons, "comparison"));
  block.open = isLatest;
  return block;
}

function showEvaluations() {
  for (const run of runs) {
    const blocks = run.evaluations.shown.map((evaluation, place) => evaluationBlock(run, evaluation, place === 0));
    byId("evaluations").append(element("div", "", ...blocks, leftOutNote(run.evaluations, "evaluation")));
  }
}
