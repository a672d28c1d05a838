// Keys are the callers' data, so they only ever reach the page through textContent.

/**
 * @typedef {{key: string, partition: number, share: number, error: number}} HotKey
 * @typedef {{
 *   events: number, skew_ratio: number, hot_keys: HotKey[],
 *   diagnosis: {code: string, detail: string, advice: string},
 *   partitions: {partition: number, events: number, bytes: number, reachable: boolean}[],
 *   split_keys: {events: number, examples: {key: string, partitions: number[]}[]},
 *   history: {seconds_ago: number, events_per_second: number, skew_ratio: number}[],
 * }} Skew
 * @typedef {{
 *   owned_partitions: number[], duplicates: number, held_events: number, late_events: number,
 *   window_bytes: number, window_memory: number, last_rebuild_seconds: number, error: ?string,
 * }} Once
 * @typedef {{
 *   name: string, policy: string, fingerprint: string, paused: boolean, unavailable?: string,
 *   queued_bytes: number, once: ?Once, skew: Skew,
 * }} Topic
 * @typedef {{
 *   version: string, unready: ?string, reload_error: ?string, memory: {used: number, limit: number},
 *   kafka: {up: boolean, brokers: number[], last_error: ?{at: string, error: string}}, topics: Topic[],
 * }} Status
 * @typedef {{status: string, key?: string, key_base64?: string, rule?: string, partition?: number,
 *   code?: string, records?: Routed[]}} Routed
 * @typedef {{value: number, hot: boolean, label: string, title: string}} Bar
 */

const REFRESH_MS = 2000;
const SKEWED = 1.5;
const HISTORY_SLICES = 60;

/** @type {(selector: string, within?: ParentNode) => HTMLElement} */
const find = (selector, within = document) => /** @type {HTMLElement} */ (within.querySelector(selector));
/** @type {(selector: string) => HTMLInputElement} */
const field = (selector) => /** @type {HTMLInputElement} */ (find(selector));
/** @type {(bytes: number) => string} */
const size = (bytes) => (bytes < 1 << 20 ? `${Math.ceil(bytes / 1024)} KiB` : `${(bytes / 2 ** 20).toFixed(1)} MiB`);
/** @type {(share: number) => string} */
const percent = (share) => `${(100 * share).toFixed(1)}%`;
// fetch refuses a relative URL on a page that was opened with a password in its own.
/** @type {(path: string) => URL} */
const endpoint = (path) => new URL(path, location.origin + location.pathname);

/** @type {(badge: HTMLElement, text: string, tone: string) => void} */
function showBadge(badge, text, tone) {
  badge.textContent = text;
  badge.className = `badge ${tone}`;
}

/** @type {(chart: HTMLElement, bars: Bar[]) => void} */
function drawBars(chart, bars) {
  const most = Math.max(1, ...bars.map((bar) => bar.value));
  chart.style.gap = bars.length > 100 ? "0" : "";
  chart.replaceChildren(...bars.map(({ value, hot, label, title }) => {
    const bar = Object.assign(document.createElement("div"), { title, className: hot ? "hot" : "" });
    bar.style.height = `${(92 * value) / most}%`;
    bar.dataset.label = label;
    return bar;
  }));
}

/** @type {(card: ParentNode, skew: Skew, isSkewed: boolean) => void} */
function drawCharts(card, { partitions, events, history }, isSkewed) {
  const mean = events / partitions.filter((load) => load.reachable).length;
  const labelEvery = Math.ceil(partitions.length / 16);
  drawBars(find(".bars", card), partitions.map((load) => ({
    value: load.events,
    hot: isSkewed && load.events >= SKEWED * mean,
    label: load.partition % labelEvery ? "" : String(load.partition),
    title: `Partition ${load.partition}: ${load.events} events, ${size(load.bytes)}`,
  })));
  const peak = Math.max(0, ...history.map((moment) => moment.events_per_second));
  find(".history-caption", card).textContent = `Events a second, last 10 minutes; peak ${Math.round(peak)}`;
  const blank = Array(HISTORY_SLICES - history.length).fill({ value: 0, hot: false, label: "", title: "" });
  drawBars(find(".history", card), blank.concat(history.map((moment) => ({
    value: moment.events_per_second,
    hot: moment.skew_ratio >= SKEWED,
    label: "",
    title: `${moment.seconds_ago} s ago: ${moment.events_per_second} a second, skew ${moment.skew_ratio.toFixed(2)}`,
  }))));
}

/** @type {(once: Once) => string} */
function describeOnce(once) {
  const counts = `${once.duplicates} duplicates, ${once.held_events} held, ${once.late_events} late`;
  const window = `${size(once.window_bytes)} of ${size(once.window_memory)} window_memory, last rebuilt in ${once.last_rebuild_seconds.toFixed(1)} s`;
  return `Owns partitions [${once.owned_partitions.join(", ")}]; ${counts}; ${window}. ${once.error ?? ""}`;
}

/** @type {(topic: Topic) => DocumentFragment} */
function card({ name, policy, fingerprint, paused, unavailable, queued_bytes, once, skew }) {
  const made = document.importNode(/** @type {HTMLTemplateElement} */ (find("#card")).content, true);
  const { code, detail, advice } = skew.diagnosis;
  const isSkewed = advice !== "";
  const isFull = once !== null && once.window_bytes > 0.9 * once.window_memory;
  const state = unavailable ? "unavailable" : paused ? "paused" : isFull ? "window full" : code.replaceAll("_", " ");
  showBadge(find(".badge", made), state, unavailable || paused || isFull || isSkewed ? "bad" : code === "balanced" ? "good" : "");
  find(".name", made).textContent = name;
  const summary = [policy, `skew ${skew.skew_ratio.toFixed(2)}`, `${size(queued_bytes)} queued`, `routing ${fingerprint}`];
  find(".facts", made).textContent = summary.join(" · ");
  const examples = skew.split_keys.examples.map((split) => `${split.key} (${split.partitions.join(" and ")})`);
  const splits = examples.length ? `Keys that reached two partitions: ${examples.join(", ")}` : "";
  find(".diagnosis", made).textContent = [unavailable, `${detail} ${advice}`, splits, once && describeOnce(once)].filter(Boolean).join("\n");
  find(".panels", made).hidden = skew.history.every((moment) => moment.events_per_second === 0) && skew.events === 0;
  drawCharts(made, skew, isSkewed);
  for (const { key, partition, share, error } of skew.hot_keys.slice(0, 5)) {
    const row = /** @type {HTMLTableSectionElement} */ (find("tbody", made)).insertRow();
    for (const text of [key, String(partition), percent(share) + (error >= 0.0005 ? ` +${percent(error)}` : "")]) {
      Object.assign(row.insertCell(), { textContent: text, title: text });
    }
  }
  return made;
}

/** @type {(lines: (?string)[]) => void} */
function showNotice(lines) {
  const text = lines.filter(Boolean).join("\n");
  Object.assign(find("#notice"), { textContent: text, hidden: !text });
}

/** @type {(status: Status) => void} */
function show({ version, unready, reload_error, kafka, memory, topics }) {
  find("#version").textContent = version;
  showBadge(find("#kafka"), kafka.up ? `Kafka is up: ${kafka.brokers.length} brokers` : "Kafka does not answer", kafka.up ? "good" : "bad");
  field("#memory").value = String(memory.used / memory.limit);
  find("#memory-text").textContent = `${size(memory.used)} of ${size(memory.limit)}`;
  showNotice([
    unready && `Unready: ${unready}`,
    reload_error && `The file on disk is not in force:\n${reload_error}`,
    kafka.last_error && `Kafka's last error, ${new Date(kafka.last_error.at).toLocaleString()}: ${kafka.last_error.error}`,
  ]);
  const busiestFirst = topics.toSorted((a, b) => Number(b.skew.events > 0) - Number(a.skew.events > 0));
  find("#topics").replaceChildren(...busiestFirst.map(card));
  const names = topics.map((topic) => topic.name);
  if (find("#topic").dataset.names !== String(names)) {
    find("#topic").dataset.names = String(names);
    find("#topic").replaceChildren(...names.map((name) => new Option(name)));
  }
}

async function refresh() {
  try {
    const response = await fetch(endpoint("v1/status"));
    const body = await response.json();
    if (response.ok) show(body);
    else showNotice([body.detail]);
  } catch (error) {
    showNotice([`The gateway does not answer: ${error}`]);
  }
  setTimeout(refresh, REFRESH_MS);
}

/** @type {(result: Routed) => string} */
function describe({ status, key, key_base64, rule, partition, code, records }) {
  if (records) return records.map(describe).join("\n");
  if (status !== "routed") return `${status}: ${code}`;
  return `key ${key ?? key_base64 ?? "(none)"} → partition ${partition}, by ${rule ?? "its setting"}`;
}

find("#route").addEventListener("submit", async (event) => {
  event.preventDefault();
  const url = endpoint(`v1/topics/${field("#topic").value}/route?${new URLSearchParams({ key: field("#key").value })}`);
  try {
    // A blob has no media type, so the gateway tells JSON from text as it does for curl.
    const answer = await (await fetch(url, { method: "POST", body: new Blob([field("#event").value]) })).json();
    find("#routed").textContent = answer.detail ?? answer.results.map(describe).join("\n");
  } catch (error) {
    find("#routed").textContent = `The gateway does not answer: ${error}`;
  }
});

refresh();
