// A chart's axes: their look, their ticks, and the reader's zoom.

// `values` are those that the traces have along the axis. `zoom` is in the data's units, so it holds on either scale.
function axis({ name, log, ...own } = {}, values, zoom, mostTicks) {
  const positive = log ? extent(values.filter((value) => value > 0)) : null;
  const shown = zoom && log ? [zoom[0] > 0 ? zoom[0] : positive[0], zoom[1]] : zoom;
  const isZoomed = shown && (!log || (shown[0] < shown[1] && shown[0] > 0));
  return {
    automargin: true, zeroline: false, showline: true, linecolor: colour("line"), gridcolor: colour("grid"),
    ticks: "outside", ticklen: 4, tickcolor: colour("card"), exponentformat: "e", minexponent: 4,
    type: log ? "log" : "linear", minorloglabels: "complete",
    title: name ? { text: clipped(name, 40), standoff: 8, font: { size: 11 } } : undefined,
    ...own, nticks: Math.min(own.nticks ?? 7, mostTicks),
    ...(log && logTicks(isZoomed ? shown : positive, Math.min(mostTicks, 7))),
    ...(isZoomed && { range: log ? shown.map(Math.log10) : [...shown], autorange: false }),
  };
}

// Plotly labels every digit of a decade, and those labels overlap.
function logTicks([low, high], most) {
  if (!(high > low)) return {};
  const [first, last] = [Math.floor(Math.log10(low)), Math.ceil(Math.log10(high))];
  const powers = Array.from({ length: last - first + 1 }, (_, index) => first + index);
  const within = (values) => values.filter((value) => value >= low / 1.1 && value <= high * 1.1);
  const multiples = (digits) => within(powers.flatMap((power) => digits.map((digit) => Number(`${digit}e${power}`))));
  const decades = multiples([1]), stride = Math.ceil(decades.length / most);
  let tickvals = [[1, 2, 5], [1, 3]].map(multiples).find((values) => values.length <= most) ?? decades.filter((_, index) => index % stride === 0);
  if (high < 5 * low) tickvals = roundNumbers(low, high, Math.min(most, 5));
  return { tickvals, ticktext: tickvals.map((value) => (value < 1e-3 || value >= 1e5 ? value.toExponential() : String(value))) };
}

function roundNumbers(low, high, most) {
  const power = 10 ** Math.floor(Math.log10((high - low) / most));
  const step = [1, 2, 5, 10].map((digit) => digit * power).find((each) => (high - low) / each <= most) ?? 10 * power;
  const first = Math.ceil(low / step), count = Math.min(Math.floor(high / step) - first + 1, most + 1);
  return Array.from({ length: count }, (_, index) => Number(((first + index) * step).toPrecision(12)));
}

const namedTicks = (names) => ({ tickvals: names.map((_, index) => index), ticktext: names.map((name) => clipped(name, 24, names)) });

function wholeTicks(values) {
  const [low, high] = extent(values);
  return high - low < 7 && values.every((value) => value === null || Number.isInteger(value)) ? { dtick: 1 } : {};
}

function extent(values) {
  let [low, high] = [Infinity, -Infinity];
  for (const value of values) {
    if (typeof value !== "number") continue;
    if (value < low) low = value;
    if (value > high) high = value;
  }
  return [low, high];
}

// A log scale, where a linear one would press most of the values against the floor.
function wantsLog(values) {
  const sorted = Float64Array.from(values.filter((value) => value !== null)).sort();
  const [low, middle, high] = [sorted[0], sorted[sorted.length >> 1], sorted.at(-1)];
  return low > 0 && high > 8 * low && middle - low < (high - low) / 6;
}
