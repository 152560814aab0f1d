// Draws /overview. Text reaches the page only as text nodes, and the token is kept only in this variable.
let token = "";
let refused = false;
let turn = 0;

const EVERY_MS = 2000;
const PATIENCE_MS = 8000;
const REASONS = {
  new: "Never stored.",
  too_short: "Below the least that may hit.",
  diverged: "The prompt differs from a stored one, part of the way in.",
  expired: "It was held, and its time ran out.",
  evicted: "It was held, and its room was needed.",
  dropped: "It left memory before it reached the disk.",
  corrupt: "Its record failed the checksum.",
  unavailable: "It is held, but could not be read in time.",
};

const byId = (id) => document.getElementById(id);
const fill = (id, ...children) => byId(id).replaceChildren(...children);
const digits = (n) => n.toLocaleString("en", { maximumSignificantDigits: 3 });
const count = (n) => n.toLocaleString("en", { notation: "compact", maximumSignificantDigits: 3 });
const percent = (part, whole) => (whole ? `${((100 * part) / whole).toFixed(1)}%` : "–");
const most = (list, field) => Math.max(...list.map((each) => each[field]));

function inUnits(value, units) {
  const [name, size] = Object.entries(units).findLast(([, size], i) => !i || value >= size);
  return `${digits(value / size)} ${name}`;
}
const size = (n) => inUnits(Math.round(n), { B: 1, KiB: 2 ** 10, MiB: 2 ** 20, GiB: 2 ** 30, TiB: 2 ** 40 });
const time = (seconds) => inUnits(seconds, { µs: 1e-6, ms: 1e-3, s: 1 });

function make(tag, { style = {}, tier, ...properties }, ...children) {
  const element = Object.assign(document.createElement(tag), properties);
  Object.assign(element.style, style);
  if (tier) element.style.setProperty("--colour", `var(--${tier}, var(--other))`);
  element.append(...children);
  return element;
}
const quiet = (text) => make("p", { className: "quiet" }, text);
const dot = (tier, text = tier) => make("span", { className: "dot", tier }, text);
const meter = (part, whole, tier) =>
  make("div", { className: "meter", tier }, make("i", { style: { width: `${(100 * part) / (whole || 1)}%` } }));

function table(headings, rows, ifEmpty) {
  const row = (tag, cells) => make("tr", {}, ...cells.map((cell) => make(tag, {}, cell)));
  return rows.length ? make("table", {}, row("th", headings), ...rows.map((cells) => row("td", cells))) : quiet(ifEmpty);
}

function drawTotals(view) {
  const asked = view.hit_tokens + view.miss_tokens;
  const totals = [
    ["Hit rate", percent(view.hit_tokens, asked), `of ${count(asked)} tokens`],
    ["Prefill saved", count(view.hit_tokens), `tokens, ${count(view.hit_tokens / view.seconds)} a second`],
    ["Requests", count(view.requests), `${count(view.requests / view.seconds)} a second`],
    ["Stored", count(view.stored_tokens), "new tokens"],
    ["Namespaces", count(view.namespaces), `named caches: ${count(view.named_caches)}`],
  ];
  fill("totals", ...totals.map(([name, figure, note]) => make("div", {}, name, make("strong", {}, figure), quiet(note))));
  const notice = (className, label, text) => make("p", { className }, make("b", {}, label), text);
  fill(
    "notices",
    ...(view.faults.length ? [notice("fault", "Faults: ", view.faults.join("; "))] : []),
    ...view.advice.map((sentence) => notice("advice", "Advice: ", sentence)),
  );
}

function drawHistory(view) {
  const asked = view.hit_tokens + view.miss_tokens;
  fill("legend", ...view.tiers.map((tier) => dot(tier.name, `${tier.name} ${percent(tier.hit_tokens, asked)}`)));
  const now = view.uptime_seconds;
  const span = Math.max(60, now - (view.history[0]?.from ?? now));
  const clock = (at) => new Date(Date.now() - 1000 * (now - at)).toLocaleTimeString();
  const bars = view.history.filter((bar) => bar.rates).map(({ from, to, rates }) => {
    const shares = Object.entries(rates);
    const style = { right: `${(100 * (now - to)) / span}%`, width: `${(100 * (to - from)) / span}%` };
    const title = [clock(from), ...shares.map(([tier, rate]) => `${tier} ${percent(rate, 1)}`)].join("\n");
    const parts = shares.map(([tier, rate]) => make("i", { tier, style: { height: `${100 * rate}%` } }));
    return make("div", { style, title }, ...parts);
  });
  fill("history", ...(bars.length ? bars : [quiet("No loads in this period.")]));
  fill("times", ...[now - span, now - span / 2, now].map((at) => make("span", {}, clock(at))));
}

function drawTier(tier, queued) {
  const held = tier.capacity_bytes ? `${size(tier.used_bytes)} of ${size(tier.capacity_bytes)}` : "";
  const notes = [
    tier.name === "shared" ? "Valkey reports its own fill" : `${count(tier.tokens)} tokens`,
    tier.compression && `${tier.compression.toFixed(2)}× compression`,
    tier.evicted_blocks && `${count(tier.evicted_blocks)} blocks evicted`,
    tier.expired_blocks && `${count(tier.expired_blocks)} blocks expired`,
    queued && `${count(queued)} blocks queued`,
  ];
  return make(
    "div",
    {},
    make("div", { className: "between" }, dot(tier.name), held),
    tier.capacity_bytes ? meter(tier.used_bytes, tier.capacity_bytes, tier.name) : "",
    quiet(notes.filter(Boolean).join(" · ")),
  );
}

function flowRow(flow, view) {
  const tier = flow.from === "engines" ? flow.to : flow.from === "dram" && flow.to !== "engines" ? flow.to : flow.from;
  const bar = meter(flow.bytes, most(view.flows, "bytes"), tier.split(" ")[0]);
  return [`${flow.from} → ${flow.to}`, bar, size(flow.bytes / view.seconds)];
}

function latencyRow({ name, tier, calls, counts, mean, p50, p99 }) {
  const bound = (seconds) => (seconds ? time(seconds) : "∞");
  const bars = counts.map((n) => make("i", { style: { height: `${(100 * n) / Math.max(...counts)}%` } }));
  const title = `${count(calls)} calls, half within ${bound(p50)}. The scale is logarithmic.`;
  return [name, make("div", { className: "spread", tier, title }, ...bars), time(mean), bound(p99)];
}

function missRow({ reason, count: times, tokens }, view) {
  const name = make("span", { title: REASONS[reason] ?? "" }, reason.replace("_", " "));
  return [name, meter(tokens, view.miss_tokens), count(times), count(tokens)];
}

function ranking(list) {
  const rows = list.map(({ name, asked_tokens: asked, hit_tokens: hit, bytes }) => [
    make("bdi", { title: name, className: name ? "" : "quiet" }, name || "no tenant"),
    meter(asked, most(list, "asked_tokens")),
    count(asked),
    percent(hit, asked),
    size(bytes),
  ]);
  return table(["", "", "tokens", "hit", "held"], rows, "Nothing is held yet.");
}

function draw(view) {
  fill("status", `live · started ${new Date(Date.now() - 1000 * view.uptime_seconds).toLocaleString()}`);
  drawTotals(view);
  drawHistory(view);
  fill("tiers", ...view.tiers.map((tier) => drawTier(tier, view.queues[tier.name])));
  fill("flows", table(["", "", "a second"], view.flows.map((flow) => flowRow(flow, view))));
  fill("latencies", table(["", "", "mean", "p99 ≤"], view.latencies.map(latencyRow), "No calls in this period."));
  const misses = view.misses.map((miss) => missRow(miss, view));
  fill("misses", table(["", "", "times", "tokens"], misses, "No misses in this period."));
  fill("models", view.models ? ranking(view.models) : quiet("Under this host name, models need the admin token."));
  // Plain HTTP beyond loopback would show the token to the network.
  const locked = isSecureContext ? "" : ", which this page takes only over HTTPS or at localhost";
  const why = refused ? "That is not the admin token." : `Tenants need the admin token${locked}.`;
  fill("tenants", view.tenants ? ranking(view.tenants) : quiet(why));
  byId("unlock").hidden = Boolean(view.tenants) || !isSecureContext;
}

async function refresh() {
  const mine = ++turn;
  const headers = token ? { Authorization: `Bearer ${token}` } : {};
  const url = `overview?seconds=${byId("period").value}`;
  const reply = await fetch(url, { headers, signal: AbortSignal.timeout(PATIENCE_MS) }).catch(() => null);
  const view = reply?.ok && (await reply.json().catch(() => null));
  if (mine !== turn) return; // A later one has begun.
  if (reply?.status === 403 && token) {
    [token, refused] = ["", true];
    return refresh();
  }
  setTimeout(() => mine === turn && !document.hidden && refresh(), EVERY_MS);
  document.body.classList.toggle("away", !view);
  if (view) draw(view);
  else fill("status", "The daemon does not answer. Still trying.");
}

byId("unlock").addEventListener("submit", (event) => {
  event.preventDefault();
  [token, refused] = [byId("token").value.trim(), false];
  event.target.reset();
  refresh();
});
byId("period").addEventListener("change", refresh);
document.addEventListener("visibilitychange", refresh);
refresh();
