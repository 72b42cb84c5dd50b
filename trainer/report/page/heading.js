// The title, the headlines and the warnings.

function aboutRun(run) {
  const {config, is_supervised, last_step} = run;
  const estimator = config["distillation.enabled"] === "true" ? "distillation" : config["algorithm.adv_estimator"];
  const method = is_supervised ? "supervised fine-tuning" : facts(estimator, config["actor_rollout_ref.rollout.name"]);
  return facts(config["actor_rollout_ref.model.path"], method, last_step !== null && `step ${last_step}`);
}

function headlineOf(run, {title, figures, unit, steps, asides = []}) {
  const notes = [steps, ...asides.map(({value, step, why}) => `${figure(value)} at step ${step}, ${why}`)];
  return element("div", "headline",
    element("span", "", compares && swatchOf({colour: runs.indexOf(run), stroke: 0}), ofRun(run, title)),
    element("b", "", figures.map(own => figure(own)).join(" → ") + unit),
    element("div", "", ...notes.map(note => element("small", "", note))));
}

function warningCard(run, {title, steps, ongoing, worst_step, evidence, advice, settings}) {
  const values = Object.entries(settings).map(([key, value]) => element("code", "", `${key}=${value}`));
  return element("div", ongoing ? "card warning" : "card warning over",
    element("h3", "", ofRun(run, `${title} (${steps}${ongoing ? ", and still" : ""})`)),
    element("p", "", `At its worst, at step ${worst_step}: ${evidence} ${advice}`),
    element("p", "settings", ...values));
}

function showHeading() {
  document.title = byId("title").textContent = runs.map(run => run.name).join(" vs ");
  byId("about").textContent = facts(
    compares ? `${runs.length} runs` : aboutRun(runs[0]),
    `written ${report.written}`,
    runs.some(run => run.joins_steps) && "long curves join neighbouring steps");
  for (const run of runs) {
    byId("headlines").append(...run.headlines.map(headline => headlineOf(run, headline)));
    byId("warnings").append(...run.warnings.map(warning => warningCard(run, warning)));
  }
}
