// The sections of charts, and the search that draws any logged metric.

const CHARTS_AT_ONCE = 12;
const metricNames = [...new Set(runs.flatMap(run => Object.keys(run.curves)))].sort();

function showCharts() {
  for (const chart of report.charts) byId(chart.section).querySelector(".charts").append(chartCard(chart));
  byId("metric-names").append(...metricNames.map(name => new Option("", name)));
}

function chartOfMetric(name) {
  const lines = runs.map((run, index) => {
    const label = compares ? run.name : name;
    return {curve: run.curves[name], label, legend: label, colour: index, stroke: 0};
  });
  return {title: name, lines: lines.filter(line => line.curve)};
}

function showFoundMetrics() {
  const words = wordsOf(chosen("metric"));
  const found = words.length ? metricNames.filter(name => hasAll(name, words)) : [];
  found.sort((a, b) => a.length - b.length);  // The nearest match comes first.
  const all = counted(metricNames.length, "logged metric");
  byId("found-count").textContent = words.length ? `${count(found.length)} of ${all}` : `Draws any of ${all}.`;
  discardCharts(byId("found"));
  showInPortions(byId("found"), found, name => chartCard(chartOfMetric(name)), CHARTS_AT_ONCE);
}
