// A chart's values at one step, for the pointer and for the keyboard. Plotly's own labels end at the chart's edge.

const tooltip = byId("tooltip");
const GAP = 12;  // Pixels, from the pointer and from the window's edge.

// A line that has no value at this step gives its last one before, unless it has ended.
function tooltipRow(line, step, chart) {
  const {x, y, band} = line.curve;
  const at = x.findLastIndex(own => own <= step);
  if (at < 0 || step > x.at(-1)) return null;
  const inBand = band ? band.x.indexOf(x[at]) : -1;
  const written = value => chart.share ? percent(value) : figure(value, 4);
  return element("div", "", swatchOf(line), `${line.label} `,
    element("b", "", written(y[at])),
    inBand >= 0 && ` (${written(band.low[inBand])} to ${written(band.high[inBand])})`,
    x[at] !== step && ` at step ${x[at]}`);
}

// Beside that point of the window, on whichever side has room.
function showTooltip({chart}, step, x, y) {
  const rows = chart.lines.map(line => tooltipRow(line, step, chart)).filter(Boolean);
  tooltip.replaceChildren(element("h3", "", `Step ${step}`), ...rows);
  tooltip.hidden = false;
  const {clientWidth, clientHeight} = document.documentElement;
  const beside = (point, size, room) => Math.max(point + size + 2 * GAP < room ? point + GAP : point - GAP - size, 0);
  tooltip.style.left = `${scrollX + beside(x, tooltip.offsetWidth, clientWidth)}px`;
  tooltip.style.top = `${scrollY + beside(y, tooltip.offsetHeight, clientHeight)}px`;
}

function hideTooltip() {
  tooltip.hidden = true;
}

function readUnderPointer(plot) {
  plot.on("plotly_hover", ({event, xvals: [x]}) => {
    const nearest = plot.steps.reduce((best, step) => Math.abs(step - x) < Math.abs(best - x) ? step : best);
    showTooltip(plot, nearest, event.clientX, event.clientY);
  });
  plot.on("plotly_unhover", hideTooltip);
}

function readByKeys(plot) {
  const last = plot.steps.length - 1;
  let place = last;

  function read() {
    const step = plot.steps[place];
    const line = {color: themed("--faint"), width: 1, dash: "dot"};
    drawOnce(plot);
    Plotly.relayout(plot, {shapes: [{type: "line", x0: step, x1: step, yref: "paper", y0: 0, y1: 1, line}]});
    plot.scrollIntoView({block: "nearest"});
    const box = plot.getBoundingClientRect();
    showTooltip(plot, step, box.left, box.bottom - GAP);
  }

  plot.tabIndex = 0;
  plot.role = "application";
  plot.ariaLabel = `${plot.chart.title}. The left and right arrows read its values.`;
  plot.onfocus = () => {
    if (plot.matches(":focus-visible")) read();
  };
  plot.onblur = () => {
    hideTooltip();
    if (plot.layout?.shapes) Plotly.relayout(plot, {shapes: null});
  };
  plot.onkeydown = event => {
    const stride = event.shiftKey ? 10 : 1;
    const places = {ArrowLeft: place - stride, ArrowRight: place + stride, Home: 0, End: last};
    if (event.key === "Escape") hideTooltip();
    if (!(event.key in places) || event.altKey || event.metaKey) return;
    event.preventDefault();
    place = Math.min(Math.max(places[event.key], 0), last);
    read();
  };
}
