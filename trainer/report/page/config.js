// The config's keys, those that differ between the runs first.

const configKeys = [...new Set(runs.flatMap(run => Object.keys(run.config)))].sort();
const differs = key => runs.some(run => run.config[key] !== runs[0].config[key]);

function configTable(keys, shownRuns, words) {
  const cellsOf = key => [key, ...shownRuns.map(run => run.config[key] ?? "(absent)")];
  const headings = shownRuns.length > 1 && ["Key", ...shownRuns.map(run => run.name)];
  return table(headings, keys.map(key => cellsOf(key).map(text => marked(text, ...words))));
}

function showConfig() {
  const words = wordsOf(chosen("key"));
  const isFiltered = words.length > 0;
  const keys = configKeys.filter(key => hasAll([key, ...runs.map(run => run.config[key])].join(" "), words));
  const different = keys.filter(differs);
  const same = keys.filter(key => !differs(key));
  byId("key-count").textContent = isFiltered ? `${count(keys.length)} of ${counted(configKeys.length, "key")}` : "";

  const noDifference = isFiltered ? "The runs differ in none of these keys." : "The configs are the same.";
  const differences = element("div", "card table differences",
    different.length ? configTable(different, runs, words) : noDifference);
  const others = element("details", "card table",
    element("summary", "", counted(same.length, "key"), compares && " in common"),
    configTable(same, [runs[0]], words));
  others.open = isFiltered;
  byId("keys").replaceChildren(...(compares ? [differences, others] : [others]));
}
