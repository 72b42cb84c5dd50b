// The title, the headlines and the warnings.

function aboutRun(run) {
  const keys = ["actor_rollout_ref.model.path", "algorithm.adv_estimator", "actor_rollout_ref.rollout.name"];
  return facts(...keys.map(key => run.config[key]), run.last_step !== null && `step ${run.last_step}`);
}

function headlineCard(run, {title, figures, unit, steps, in_common}) {
  const value = figures.map(own => figure(own)).join(" → ") + unit;
  return element("div", "card",
    element("span", "", ofRun(run, title)),
    element("b", "", value),
    element("small", "", steps),
    in_common && element("small", "", `${figure(in_common.value)} at step ${in_common.step}, the last in all runs`));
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
    byId("headlines").append(...run.headlines.map(headline => headlineCard(run, headline)));
    byId("warnings").append(...run.warnings.map(warning => warningCard(run, warning)));
  }
}
