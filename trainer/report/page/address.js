// What the reader has chosen. It is kept after the "#" of the page's address, and the controls only show it.
// So a reload, the Back button and a copied link all give the same view.

const choices = () => new URLSearchParams(location.hash.slice(1));
const chosen = name => choices().get(name) ?? "";

function choose(name, value) {
  const all = choices();
  all.set(name, value);
  const address = new URL(location.href);
  address.hash = new URLSearchParams([...all].filter(([, own]) => own !== ""));
  history.replaceState(null, "", address);
}

// Options are pairs of a value and a label. A choice that is not among them gives way to the first.
function offer(select, options) {
  select.replaceChildren(...options.map(([value, label]) => new Option(label, value)));
  select.value = chosen(select.name);
  if (select.selectedIndex < 0) select.selectedIndex = 0;
}

// Calls `show` now, and whenever the form or the address changes.
function watch(form, show) {
  function showAddress() {
    for (const input of form.querySelectorAll("input")) input.value = chosen(input.name);
    show();
  }

  form.oninput = form.onchange = ({target}) => {
    if (target.value === chosen(target.name)) return;
    choose(target.name, target.value);
    show();
  };
  form.onsubmit = event => event.preventDefault();
  addEventListener("hashchange", showAddress);
  showAddress();
}

// Following a link to a section would replace the choices.
for (const link of document.querySelectorAll("nav a")) {
  link.onclick = event => {
    event.preventDefault();
    const section = document.querySelector(link.hash);
    moveFocusTo(section);
    section.scrollIntoView();
  };
}
