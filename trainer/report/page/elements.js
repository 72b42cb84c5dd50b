// The page's data, and the pieces that every section is made of. Text from a run enters the page only as text nodes.
"use strict";

const byId = id => document.getElementById(id);
const report = JSON.parse(byId("data").textContent);
const runs = report.runs;
const compares = runs.length > 1;

function figure(value, digits = 3) {
  if (value === null) return "none";
  const rounded = Number(value.toPrecision(digits));
  if (rounded !== 0 && Math.abs(rounded) < 1e-4) return rounded.toExponential();
  return rounded.toLocaleString("en", {maximumFractionDigits: 8});
}

const percent = share => `${figure(100 * share)}%`;
const count = number => number.toLocaleString("en");
const counted = (number, noun) => `${count(number)} ${noun}${number === 1 ? "" : "s"}`;
const facts = (...parts) => parts.filter(Boolean).join(" · ");
const ofRun = (run, text) => compares ? `${run.name}: ${text}` : text;

// Children that are false, null or empty are left out.
function element(tag, className, ...children) {
  const node = document.createElement(tag);
  if (className) node.className = className;
  node.append(...children.filter(child => child || child === 0));
  return node;
}

// A cell is a text, a node, or a list of them.
function table(headings, rows) {
  const row = (tag, cells) => element("tr", "", ...cells.map(cell => element(tag, "", ...[cell].flat())));
  return element("table", "", headings && row("th", headings), ...rows.map(cells => row("td", cells)));
}

function promptCell(text, origin) {
  return element("div", "prompt-cell", element("pre", "", text), element("small", "", origin));
}

const wordsOf = text => text.split(/\s+/).filter(Boolean);
const hasAll = (text, words) => words.every(word => patternOf(word).test(text));

// It matches any of the phrases, in any case.
function patternOf(...phrases) {
  const literals = phrases.map(phrase => phrase.replace(/[\\^$.*+?()[\]{}|]/g, "\\$&"));
  return new RegExp(`(${literals.join("|")})`, "i");
}

// The text in pieces, with each place that has one of the phrases marked.
function marked(text, ...phrases) {
  if (!phrases.some(Boolean)) return [text];
  return text.split(patternOf(...phrases)).map((piece, place) => place % 2 ? element("mark", "", piece) : piece);
}

function moveFocusTo(node) {
  node.tabIndex = -1;
  node.focus();
}

// Fills the list with the first items' cards, and a button for more. Focus goes on from the button to the new cards.
function showInPortions(list, items, cardOf, atOnce) {
  const waiting = [...items];
  const more = element("button", "more");

  function addPortion() {
    const cards = waiting.splice(0, atOnce).map(cardOf);
    more.before(...cards);
    more.textContent = `Show more (${count(waiting.length)} left)`;
    more.hidden = !waiting.length;
    return cards;
  }

  list.replaceChildren(more);
  more.onclick = () => moveFocusTo(addPortion()[0]);
  addPortion();
}
