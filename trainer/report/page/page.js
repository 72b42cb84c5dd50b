// The heading, the warnings and the config. Text from a run enters the page only as text nodes.
"use strict";
const report = JSON.parse(document.getElementById("data").textContent);
const runs = report.runs, compares = runs.length > 1;
const MAX_SOURCES = 6;  // Among the headlines. The chart has them all.
const byId = id => document.getElementById(id);
const figure = value => value === null ? "none" : Number(value.toPrecision(3)).toLocaleString("en", {maximumFractionDigits: 8});

function element(tag, className, ...children) {
  const node = document.createElement(tag);
  if (className) node.className = className;
  node.append(...children.filter(child => child || child === 0));
  return node;
}

function points(run, name) {
  const values = run.series[name] ?? [], present = (_, index) => values[index] !== null;
  return values.length ? {x: run.steps.filter(present), y: values.filter(present)} : {x: [], y: []};
}

function showHeading() {
  document.title = byId("title").textContent = runs.map(run => run.name).join(" vs ");
  const facts = run => [
    run.config["actor_rollout_ref.model.path"], run.config["algorithm.adv_estimator"],
    run.config["actor_rollout_ref.rollout.name"], `step ${run.steps.at(-1) ?? 0}`,
  ].filter(Boolean).join(" · ");
  byId("about").textContent = `${compares ? `${runs.length} runs` : facts(runs[0])} · written ${report.written}`;
  const change = ({y}) => y.length > 1 ? `${figure(y[0])} → ${figure(y.at(-1))}` : figure(y[0]);
  const median = ({y}) => y.toSorted((a, b) => a - b)[y.length >> 1];
  for (const run of runs) {
    const validations = Object.keys(run.series).filter(name => /^val-core\/.*\/mean@/.test(name)).slice(0, MAX_SOURCES);
    const tiles = [
      ...validations.map(name => [name, `Validation, ${name.slice("val-core/".length)}`, change]),
      ["critic/score/mean", "Training reward", change],
      ["response_length/mean", "Response length", change],
      ["timing_s/step", "Median step", own => `${figure(median(own))} s`],
      ["perf/shared_token_ratio", "Tokens saved by sharing", own => `${Math.round(100 * median(own))}%`],
    ].filter(([name]) => points(run, name).y.length).slice(0, compares ? validations.length || 1 : undefined);
    for (const [name, label, describe] of tiles) {
      const caption = element("span", "", compares ? `${run.name}: ${label}` : label);
      byId("headlines").append(element("div", "card", caption, element("b", "", describe(points(run, name)))));
    }
  }
}

function showWarnings() {
  for (const run of runs) for (const {title, evidence, advice, first, last, ongoing} of run.warnings) {
    const when = first === last ? `at step ${first}` : ongoing ? `first at step ${first}, and still at ${last}` : `first at step ${first}, last at ${last}`;
    byId("warnings").append(element("div", ongoing ? "card warning" : "card warning over",
      element("h3", "", `${compares ? `${run.name}: ` : ""}${title} (${when})`),
      element("p", "", `${evidence} ${advice}`)));
  }
}

function showConfig() {
  const keys = [...new Set(runs.flatMap(run => Object.keys(run.config)))].sort();
  const differs = key => runs.some(run => run.config[key] !== runs[0].config[key]);
  const row = (tag, cells) => element("tr", "", ...cells.map(cell => element(tag, "", cell)));
  const table = (own, shown) => element("table", "",
    shown.length > 1 && row("th", ["Key", ...shown.map(run => run.name)]),
    ...own.map(key => row("td", [key, ...shown.map(run => run.config[key] ?? "(absent)")])));
  const different = keys.filter(differs), same = keys.filter(key => !differs(key));
  if (compares) byId("config").append(element("div", "card table differences",
    different.length ? table(different, runs) : "The configs are the same."));
  byId("config").append(element("details", "card table",
    element("summary", "", `${same.length} keys${compares ? " that are the same" : ""}`), table(same, [runs[0]])));
}

showHeading();
showWarnings();
showConfig();
