// Draws a chart, as metrics/charts.py describes it, when it comes into view. Plotly gets numbers, and no run's text.

const COLOURS = [
  "#3b7ddd", "#e8833a", "#2fa36b", "#d6504d", "#9068d0", "#20a5b8", "#c9a227",
  "#d867a8", "#8a94a3", "#8c6d4f", "#1f4e8c", "#9bbb3c", "#7a2f5a",
];
const STROKES = [
  {dash: "solid", border: "solid", symbol: "circle"},
  {dash: "dot", border: "dotted", symbol: "diamond"},
  {dash: "dash", border: "dashed", symbol: "square"},
];
const MAX_BARS = 100;
const MAX_MARKERS = 24;

const colourOf = line => COLOURS[line.colour] ?? `hsl(${line.colour * 137 % 360}, 55%, 55%)`;
const hasBands = chart => chart.lines.some(line => line.curve.band);
const themed = name => getComputedStyle(document.documentElement).getPropertyValue(name);

function swatchOf(line) {
  const swatch = element("i", "swatch");
  swatch.style.borderTop = `3px ${STROKES[line.stroke].border} ${colourOf(line)}`;
  return swatch;
}

function traceOf(line, chart) {
  const {x, y} = line.curve;
  const {dash, symbol} = STROKES[line.stroke];
  const color = colourOf(line);
  if (chart.bars && x.length <= MAX_BARS) return {x, y, type: "bar", marker: {color}, hoverinfo: "none"};
  const trace = {x, y, hoverinfo: "none", marker: {size: 5, symbol}, line: {color, dash, width: 1.8}};
  trace.mode = x.length <= (chart.stacks ? 1 : MAX_MARKERS) ? "lines+markers" : "lines";
  if (chart.stacks) {
    trace.stackgroup = "all";
    trace.line.width = 0.5;
  }
  if (line.is_minor) {
    trace.opacity = 0.6;
    trace.line.width = 1;
  }
  return trace;
}

function bandOf(line) {
  const {x, low, high} = line.curve.band;
  const color = colourOf(line);
  return {
    x: [...x, ...x.toReversed()], y: [...high, ...low.toReversed()], hoverinfo: "skip", opacity: 0.16,
    mode: "lines", fill: "toself", fillcolor: color,
    line: {color, width: x.length === 1 ? 10 : 0},  // A band of one step has no width of its own.
  };
}

function valueAxis(chart) {
  const values = chart.lines.flatMap(line => line.curve.y);
  const axis = {gridcolor: themed("--line"), zeroline: false, automargin: true, ticklabelstandoff: 4};
  axis.exponentformat = "e";
  if (chart.share) axis.tickformat = ".0%";
  if (chart.top) {
    axis.range = [0, chart.top];
  } else if (chart.share && !chart.stacks) {
    const highest = Math.max(0.1, ...values);
    axis.range = [-0.05 * highest, 1.08 * highest];
  } else if (typeof chart.floor === "number" && values.some(value => value < chart.floor)) {
    axis.range = [chart.floor, 1];
  } else if (!values.some(Boolean) && !hasBands(chart)) {
    axis.range = [-0.05, 1];
  } else if (values.every(value => value === values[0]) && !chart.stacks && !hasBands(chart)) {
    // Plotly would pad it by 1, and a learning rate would look like 0.
    axis.range = [Math.min(0, 2 * values[0]), Math.max(0, 2 * values[0])];
  }
  return axis;
}

function stepAxis(steps) {
  return {
    title: {text: "step", standoff: 2, font: {size: 11}}, showgrid: false, zeroline: false, automargin: true,
    dtick: steps.at(-1) - steps[0] < 8 ? 1 : undefined,
    showspikes: true, spikemode: "across", spikethickness: -1, spikedash: "dot", spikecolor: themed("--faint"),
  };
}

function draw(plot) {
  const {chart} = plot;
  const bands = chart.lines.filter(line => line.curve.band).map(bandOf);
  const layout = {
    margin: {l: 8, r: 8, t: 8, b: 8}, showlegend: false, barmode: "stack", hovermode: "x", hoverdistance: -1,
    paper_bgcolor: "rgba(0,0,0,0)", plot_bgcolor: "rgba(0,0,0,0)",
    font: {color: themed("--faint"), size: 11, family: "system-ui, sans-serif"},
    xaxis: stepAxis(plot.steps), yaxis: valueAxis(chart),
  };
  const traces = chart.lines.map(line => traceOf(line, chart));
  Plotly.react(plot, [...bands, ...traces], layout, {displayModeBar: false, responsive: true, showTips: false});
}

function drawOnce(plot) {
  if (plot.data) return;
  appearing.unobserve(plot);
  draw(plot);
  readUnderPointer(plot);
}

const appearing = new IntersectionObserver(entries => {
  for (const entry of entries) {
    if (entry.isIntersecting) drawOnce(entry.target);
  }
}, {rootMargin: "200px"});

function chartCard(chart) {
  const plot = element("div", "plot");
  plot.chart = chart;
  plot.steps = [...new Set(chart.lines.flatMap(line => line.curve.x))].sort((a, b) => a - b);
  // Plotly would take a swipe for a zoom, and keep the page from scrolling.
  plot.addEventListener("touchstart", event => event.stopPropagation(), {capture: true, passive: true});
  readByKeys(plot);
  appearing.observe(plot);
  const keys = chart.lines.map(line => element("span", "", swatchOf(line), line.legend));
  return element("div", "card chart",
    element("h3", "", chart.title),
    plot,
    element("div", "legend", ...keys),
    hasBands(chart) && element("p", "note", "Bands are 95% intervals over prompts."),
    chart.note && element("p", "note", chart.note));
}

function discardCharts(list) {
  hideTooltip();  // The pointer may rest on one of them, and would never leave it.
  for (const plot of list.querySelectorAll(".plot")) {
    appearing.unobserve(plot);
    Plotly.purge(plot);
  }
}

matchMedia("(prefers-color-scheme: dark)").onchange = () => document.querySelectorAll(".js-plotly-plot").forEach(draw);
