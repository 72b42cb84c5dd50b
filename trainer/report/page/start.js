// Fills the page, and hides the sections for which the runs have nothing.

function hideEmptySections() {
  for (const section of document.querySelectorAll("section")) {
    section.hidden = !section.querySelector(".card");
  }
  byId("search").hidden = !metricNames.length;
  byId("samples").hidden = !runs.some(run => Object.values(run.samples).some(split => split.stored_steps));
  byId("config").hidden = !configKeys.length;
  for (const link of document.querySelectorAll("nav a")) link.hidden = document.querySelector(link.hash).hidden;
}

showHeading();
showCharts();
showEvaluations();
showPrompts();
watch(byId("metric-search"), showFoundMetrics);
watch(byId("filters"), showSamples);
watch(byId("key-search"), showConfig);
hideEmptySections();
