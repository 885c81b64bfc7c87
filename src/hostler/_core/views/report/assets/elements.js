// The page's parts. Text enters the page here, and only ever as text nodes.

function el(tag, properties, ...children) {
  const [name, ...classes] = tag.split(".");
  const node = Object.assign(document.createElement(name), properties);
  node.classList.add(...classes);
  node.append(...children.flat(Infinity).filter((child) => child || child === 0));
  return node;
}

function toned(node, colour) {
  node.style.setProperty("--tone", colour);
  return node;
}

const isPrinting = () => document.documentElement.classList.contains("printing");
const unique = (items) => [...new Set(items)];
const plural = (count, noun) => `${count.toLocaleString("en")} ${noun}${count === 1 ? "" : "s"}`;
const dated = (seconds) => new Date(seconds * 1000).toLocaleString([], { dateStyle: "medium", timeStyle: "short" });

function brief(value, digits = 5) {
  if (typeof value !== "number") return String(value ?? "");
  if (!Number.isFinite(value)) return Number.isNaN(value) ? "nan" : value > 0 ? "inf" : "-inf";
  if (Number.isSafeInteger(value)) return String(value);
  const size = Math.abs(value), rounded = Number(value.toPrecision(digits));
  return size < 1e-4 || size >= 1e7 ? rounded.toExponential() : String(rounded);
}

// JSON has no such numbers, so a metric's come as text.
const NOT_FINITE = new Map([["nan", NaN], ["inf", Infinity], ["-inf", -Infinity]]);
const metricsOf = (pairs) => new Map(pairs.map(([name, value]) => [name, NOT_FINITE.get(value) ?? value]));

// A parameter's value in full, since two may differ only in their last digit.
const spelled = (value) => (value === undefined ? "" : typeof value === "object" ? JSON.stringify(value) : String(value));

function grouped(items, keyOf) {
  const groups = new Map();
  for (const item of items) {
    const key = keyOf(item);
    if (groups.has(key)) groups.get(key).push(item);
    else groups.set(key, [item]);
  }
  return groups;
}

function timeUnit(seconds) {
  return seconds < 300 ? ["seconds", 1] : seconds < 5 * 3600 ? ["minutes", 60] : ["hours", 3600];
}

function duration(seconds) {
  const [name, size] = timeUnit(seconds);
  return seconds === null ? "" : `${brief(seconds / size, 3)}${name[0]}`;
}

// A long name may go on in the next line after `_`, `/` or `.`, where a browser alone would cut it at any letter.
const breakable = (name) => String(name).split(/(?<=[_/.])(?=\D)/).map((part, index) => [index > 0 && el("wbr"), part]);

// A name of at most `most` letters. It loses its middle, or else whatever leaves it unlike the names that it is `among`.
function shortened(name, most, among = []) {
  if (name.length <= most) return name;
  const tail = most >> 1, ends = (text) => `${text.slice(0, most - tail - 1)}…${text.slice(-tail)}`;
  const alike = among.filter((other) => other.length > most && ends(other) === ends(name));
  if (!alike.some((other) => other !== name)) return ends(name);
  let shared = 0;
  while (alike.every((other) => other[shared] === name[shared])) shared++;
  const from = Math.max(shared - 4, 0), middle = (text) => `…${text.slice(from, from + most - 2)}…`;
  return alike.some((other) => other !== name && middle(other) === middle(name)) ? name : middle(name);
}

const note = (text) => el("span.note", {}, text);
const badge = (status) => toned(el(status === "running" ? "span.status.going" : "span.status", {}, status), `var(--${status})`);
const swatch = (colour) => toned(el("span.swatch"), colour);
const stroke = (colour, dash) => toned(el(`span.stroke.${dash}`), colour);

const MOST_KEYS = 40;

// An entry is a text, a colour and perhaps a dash. `onPoint` is given the text that is pointed at, and then nothing.
function legend(entries, onPoint = null, key = "legend") {
  const isCut = entries.length > MOST_KEYS && !isPrinting() && !view.get(key);
  const keys = entries.map(([text, colour, dash], index) => {
    const listeners = onPoint && { onpointerenter: () => onPoint(text), onpointerleave: () => onPoint() };
    return el("span", { hidden: isCut && index >= MOST_KEYS, ...listeners }, dash ? stroke(colour, dash) : swatch(colour), text);
  });
  const onclick = () => (view.set(key, true), node.replaceWith(legend(entries, onPoint, key)));
  const node = el("div.legend", {}, keys, isCut && el("button", { onclick }, `Show ${entries.length - MOST_KEYS} more`));
  return node;
}

const statusLegend = (statuses) => legend(unique(statuses).map((status) => [status, `var(--${status})`]));
const grid = (...cards) => el("div.grid", {}, cards);
const stack = (...cards) => el("div.stack", {}, cards);
const card = (title, aside, ...body) => el("div.card", {}, title && el("div.top", {}, el("h3", {}, breakable(title)), aside), body);
const definitions = (pairs) => el("dl", {}, pairs.map(([name, value]) => [el("dt", {}, breakable(name)), el("dd", {}, value)]));

function tiles(...rows) {
  const tile = ([label, value, below], index) =>
    el(index ? "div.card.tile" : "div.card.tile.lead", { title: `${label}: ${value}` }, note(breakable(label)), el("b", {}, value), note(below));
  return el("div.grid.tiles", {}, rows.filter(Boolean).map(tile));
}

function section(title, controls, ...body) {
  const id = title.toLowerCase().replaceAll(" ", "-");
  return el("section", { id }, el("div.heading", {}, el("h2", {}, title), controls), body);
}

function pageHeader(title, status, ...details) {
  const parts = details.filter(Boolean).map((detail) => el("span", {}, detail));
  return el("header", {}, el("h1", {}, el("span", {}, breakable(title)), status && badge(status)), el("p", {}, parts));
}

// A button for `settings[name]`, where `settings` is remembered under `key`.
function toggle(label, key, name, onChange = () => redraw()) {
  const settings = view.get(key), button = keyed(`${key} ${name}`, el("button", {}, label));
  button.setAttribute("aria-pressed", settings[name]);
  button.onclick = () => {
    button.setAttribute("aria-pressed", (settings[name] = !settings[name]));
    onChange();
  };
  return button;
}

function menu(label, choices, chosen, onChange) {
  const options = choices.map(([value, text]) => el("option", { value, selected: value === chosen }, text));
  const select = keyed(`menu ${label}`, el("select", { ariaLabel: label, onchange: () => onChange(select.value) }, options));
  return el("label", {}, label, select);
}

// A card that opens and closes.
function folded(key, isOpen, summary, ...body) {
  const node = el("details.card", { open: view.get(`open ${key}`) ?? isOpen }, el("summary", {}, summary), body);
  node.firstChild.onclick = () => view.set(`open ${key}`, !node.open);
  node.ontoggle = () => node.querySelectorAll("pre").forEach((text) => text.followsEnd && !text.scrollTop && text.scrollTo(0, text.scrollHeight));
  return node;
}

const logText = (key, text) => keyed(`log ${key}`, el("pre", { followsEnd: true }, text));

function findingCards({ name, findings }, isNamed) {
  return findings.map(([kind, message]) => el("div.card.finding", {}, el("h3", {}, isNamed ? `${name}: ${kind}` : kind), el("p", {}, message)));
}

function failureCard(title, text) {
  return el("div.card.failure", {}, el("h3", {}, title), keyed(`failure ${title}`, el("pre", {}, text)));
}

function commandCard(title, command, ...more) {
  const text = el("pre.command", {}, command), copy = el("button", {}, "Copy");
  copy.onclick = () => {
    getSelection().selectAllChildren(text); // Where the clipboard is closed to us, Ctrl-C does the rest.
    navigator.clipboard?.writeText(command).then(() => ((copy.textContent = "Copied"), getSelection().removeAllRanges()), () => {});
  };
  return card(title, copy, text, more);
}
