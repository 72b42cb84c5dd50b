// The curves that charts.py lists. Each is drawn when it comes into view.
const COLOURS = ["#3b7ddd", "#e8833a", "#2fa36b", "#d6504d", "#9068d0", "#20a5b8", "#c9a227", "#d867a8", "#8a94a3", "#8c6d4f", "#1f4e8c", "#9bbb3c", "#7a2f5a"];
const BORDERS = {solid: "solid", dot: "dotted", dash: "dashed"};  // By Plotly's name for the line.
const MAX_POINTS = 500;

// Plotly reads tags and links in its labels.
const asText = text => text.replaceAll("&", "&amp;").replaceAll("<", "&lt;").replaceAll(">", "&gt;").replaceAll("%", "&#37;");

function linesOf(chart, run) {
  const pattern = new RegExp(chart.match);
  return Object.keys(run.series).flatMap(name => {
    const label = name.match(pattern)?.[1], own = label === undefined ? null : points(run, name);
    if (!own?.y.length || (chart.stacks && !own.y.some(Boolean)) || (compares && chart.main && label !== chart.main)) return [];
    if (!chart.stacks) return [{run, label: chart.labels?.[label] ?? label, ...own}];
    // A phase that a step lacks took no time in it.
    const trained = (_, index) => run.series["timing_s/step"]?.[index] !== null;
    return [{run, label, x: run.steps.filter(trained), y: run.series[name].filter(trained).map(value => value ?? 0)}];
  }).sort((a, b) => (b.label === chart.main) - (a.label === chart.main));
}

function thinned({x, y, label}, chart) {
  const size = Math.ceil(x.length / MAX_POINTS), starts = x.map((_, index) => index).filter(index => index % size === 0);
  const join = values => label === "max" || chart.peaks ? Math.max(...values)
    : label === "min" ? Math.min(...values) : values.reduce((a, b) => a + b) / values.length;
  return {x: starts.map(at => x.slice(at, at + size).at(-1)), y: starts.map(at => join(y.slice(at, at + size)))};
}

function draw(plot) {
  const {chart, lines} = plot.content, style = getComputedStyle(document.documentElement);
  const colour = name => style.getPropertyValue(name), axis = {gridcolor: colour("--line"), zeroline: false, automargin: true};
  const traces = lines.map(line => chart.bars && line.x.length <= 100 ? {
    x: line.x, y: line.y, name: asText(line.name), type: "bar", marker: {color: line.colour},
  } : ({
    ...thinned(line, chart), name: asText(line.name), type: "scatter", stackgroup: chart.stacks ? "all" : undefined,
    mode: line.x.length < (chart.stacks ? 2 : 25) ? "lines+markers" : "lines", marker: {size: 4},
    line: {color: line.colour, width: chart.stacks ? 0.5 : line.isMinor ? 1 : 1.8, dash: line.dash},
    opacity: line.isMinor ? 0.6 : 1,
  }));
  const isLow = typeof chart.floor === "number" && lines.some(line => line.y.some(value => value < chart.floor));
  const isZero = lines.every(line => !line.y.some(Boolean));
  Plotly.react(plot, traces, {
    margin: {l: 8, r: 8, t: 8, b: 8}, showlegend: false, barmode: "stack", hovermode: "x unified",
    paper_bgcolor: "rgba(0,0,0,0)", plot_bgcolor: "rgba(0,0,0,0)",
    font: {color: colour("--faint"), size: 11, family: "system-ui, sans-serif"},
    hoverlabel: {bgcolor: colour("--card"), bordercolor: colour("--line"), namelength: 40},
    xaxis: {...axis, showgrid: false, dtick: lines.every(line => line.x.at(-1) - line.x[0] < 8) ? 1 : undefined},
    yaxis: {...axis, tickformat: chart.share ? ".0%" : undefined, hoverformat: chart.share ? ".1%" : ".4~g",
      exponentformat: "e", ticklabelstandoff: 4, range: isLow ? [chart.floor, 1] : isZero && !chart.share ? [-0.05, 1] : chart.range,
      ...(chart.share && !chart.stacks ? {rangemode: "nonnegative", autorangeoptions: {include: [0, 0.1, 1.08 * Math.max(...traces.flatMap(trace => trace.y))]}} : {})},
  }, {displayModeBar: false, responsive: true});
}

const appearing = new IntersectionObserver(entries => {
  for (const {target} of entries.filter(entry => entry.isIntersecting)) {
    appearing.unobserve(target);
    draw(target);
  }
}, {rootMargin: "200px"});

function addChart(section, chart, title, lines, related = lines) {
  if (!lines.length) return;
  const labels = [...new Set(related.map(line => line.label))], byRun = compares && !chart.stacks;
  for (const line of lines) {
    const place = labels.indexOf(line.label);
    line.isMinor = Boolean(chart.main) && line.label !== chart.main;
    line.colour = COLOURS[(byRun ? runs.indexOf(line.run) : place) % COLOURS.length];
    line.dash = byRun ? Object.keys(BORDERS)[place % 3] : "solid";
    line.name = !byRun ? line.label : labels.length > 1 ? `${line.run.name}: ${line.label}` : line.run.name;
  }
  const plot = Object.assign(element("div", "plot"), {content: {chart, lines}});
  const keys = lines.length > 1 || compares || chart.stacks || chart.names_lines ? lines : [];
  const legend = element("div", "legend", ...keys.map(line => {
    const swatch = element("i");
    swatch.style.borderTop = `3px ${BORDERS[line.dash]} ${line.colour}`;
    return element("span", "", swatch, line.name);
  }));
  byId(section).querySelector(".charts").append(element("div", "card", element("h3", "", title), plot, legend));
  appearing.observe(plot);
}

for (const chart of report.charts) {
  const lines = runs.flatMap(run => linesOf(chart, run));
  if (!(chart.stacks && compares)) {
    addChart(chart.section, chart, chart.title, lines);
    continue;
  }
  // Stacks cannot share a chart, so each run gets its own, all on one scale.
  const longest = runs.flatMap(run => points(run, "timing_s/step").y).reduce((a, b) => Math.max(a, b), 0);
  const scaled = {...chart, range: [0, chart.share ? 1 : longest]};
  for (const run of runs) {
    addChart(chart.section, scaled, `${run.name}: ${chart.title}`, lines.filter(line => line.run === run), lines);
  }
}

// One chart for each reward component or extra, with training and validation together.
const extras = runs.flatMap(run => linesOf({match: report.extras.training}, run))
  .map(line => ({...line, extra: line.label, label: "training"}));
for (const line of runs.flatMap(run => linesOf({match: report.extras.validation}, run))) {
  const extra = extras.map(known => known.extra).filter(name => line.label.endsWith(`/${name}`))
    .sort((a, b) => b.length - a.length)[0] ?? line.label.split("/").at(-1);
  extras.push({...line, extra, label: `validation, ${line.label.slice(0, -extra.length - 1)}`});
}
const repeatsScore = line => line.extra === "reward" && extras.some(other =>
  other.extra === "score" && other.run === line.run && other.label === line.label && String(other.y) === String(line.y));
for (const extra of new Set(extras.map(line => line.extra))) {
  addChart("rewards", {names_lines: true}, extra, extras.filter(line => line.extra === extra && !repeatsScore(line)));
}
for (const {parentElement: section} of document.querySelectorAll(".charts")) section.hidden = !section.querySelector(".plot");
if (runs.some(run => run.steps.length > MAX_POINTS)) {
  byId("about").append(` · a curve of more than ${MAX_POINTS} steps joins neighbouring steps`);
}
matchMedia("(prefers-color-scheme: dark)").onchange = () => document.querySelectorAll(".js-plotly-plot").forEach(draw);
