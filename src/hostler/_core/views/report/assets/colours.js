// The page's colours, for Plotly, which cannot read CSS variables.

const MOST_COLOURS = 120; // More could not be told apart.

const colours = new Map(); // Those of the present theme. Asking the browser for one makes it lay the page out.

function colour(name) {
  if (!colours.has(name)) colours.set(name, getComputedStyle(document.documentElement).getPropertyValue(`--${name}`).trim());
  return colours.get(name);
}

// After the theme's own colours, each is the one that looks least like any before it.
function seriesColour(index) {
  if (!colours.has("palette")) colours.set("palette", colour("series").split(" "));
  const palette = colours.get("palette"), place = index % MOST_COLOURS;
  if (place >= palette.length) palette.push(...farthestColours(palette, MOST_COLOURS - palette.length));
  return palette[place];
}

function farthestColours(taken, count) {
  const levels = ["00", "24", "48", "6c", "90", "b4", "d8", "fc"], [darkest, lightest] = document.documentElement.dataset.theme === "dark" ? [0.52, 0.95] : [0.25, 0.82];
  const candidates = levels.flatMap((r) => levels.flatMap((g) => levels.map((b) => `#${r}${g}${b}`)))
    .map((hex) => ({ hex, lab: oklab(hex), distance: Infinity })).filter(({ lab }) => lab[0] > darkest && lab[0] < lightest);
  const take = (hex) => {
    const lab = oklab(hex);
    for (const each of candidates) each.distance = Math.min(each.distance, Math.hypot(...lab.map((value, axis) => value - each.lab[axis])));
    return hex;
  };
  taken.forEach(take);
  return Array.from({ length: count }, () => take(candidates.reduce((best, each) => (each.distance > best.distance ? each : best)).hex));
}

// A colour in Ottosson's Oklab space, where distances are roughly as the eye sees them.
function oklab(hex) {
  const times = (rows, vector) => rows.map((row) => row.reduce((sum, weight, index) => sum + weight * vector[index], 0));
  const linear = [1, 3, 5].map((at) => (parseInt(hex.slice(at, at + 2), 16) / 255) ** 2.2);
  const cones = times([[0.4122, 0.5363, 0.0514], [0.2119, 0.6807, 0.1074], [0.0883, 0.2817, 0.63]], linear).map(Math.cbrt);
  return times([[0.2105, 0.7936, -0.0041], [1.978, -2.4286, 0.4506], [0.0259, 0.7828, -0.8087]], cones);
}
