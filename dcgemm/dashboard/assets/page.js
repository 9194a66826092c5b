// Shows the job that a report holds, or follows the scheduler's.

const RETRY = 2000; // milliseconds
const SILENT = 10; // seconds without news, after which the page says so
const LOST = "Its process has gone without a word, so the job has stopped.";
const STOPPED = ["failed", "interrupted", "lost"];
const VIEWER = Math.random().toString(36).slice(2);

const given = JSON.parse(byId("given").textContent);
const say = (id, text) => (byId(id).textContent = text);
const fileName = (place) => place.split("/").at(-1);
let shown = null;

function bar(share) {
  const filled = element("div", "");
  filled.style.width = percent(Math.min(share, 1));
  return element("div", "bar", filled);
}

function figures(job) {
  const rate = (text) => (job.state === "lost" ? "–" : `${text}/s`);
  const peak = job.peak_flops_per_second;
  const beside = peak ? [`of a peak of ${flops(peak)}/s`, job.flops_per_second / peak] : [`${flops(job.flops_computed)} done`];
  const speed = ["Speed", rate(flops(job.flops_per_second)), ...beside];
  const [moved, needed] = [job.bytes_read_per_second + job.bytes_written_per_second, job.bytes_needed_per_second];
  const storage = ["Storage", rate(bytes(moved)), `that peak needs ${bytes(needed)}/s`, moved / needed];
  const retries = `storage ${count(job.storage_retries)}, work ${count(job.work_retries)}`;
  return [
    ...(job.flops ? [speed] : []),
    ...(needed ? [storage] : []),
    ["Occupancy", percent(job.occupancy), `on ${plural(job.workers, "worker")}`, job.occupancy],
    ["Read", bytes(job.bytes_read), rate(bytes(job.bytes_read_per_second))],
    ["Written", bytes(job.bytes_written), rate(bytes(job.bytes_written_per_second))],
    ["Memory", bytes(job.memory), `of ${bytes(job.memory_budget)} a worker`, job.memory / job.memory_budget],
    ["Retries", count(job.storage_retries + job.work_retries), retries],
  ].map(([name, value, note, share]) => {
    const [number, unit = ""] = value.split(" ");
    const figure = element("dd", "value", number, unit && element("small", "", ` ${unit}`));
    const beneath = element("dd", "faint", note, share === undefined ? "" : bar(share));
    return element("div", name.toLowerCase(), element("dt", "", name), figure, beneath);
  });
}

function workerRows(workers) {
  const labels = ["worker", "slots", "occupancy", "computed", "read", "written", "memory"];
  const labelled = (cell, at) => (cell.setAttribute("data-label", labels[at]), cell);
  const row = (className, tag, cells) =>
    element("tr", className, ...cells.map((cell) => element(tag, "", cell)).map(labelled));
  const name = ({ number, address, lost }) =>
    element("span", "", swatch(workerColour(number)), number, element("small", "", address, lost ? " (gone)" : ""));
  return [
    row("", "th", labels),
    ...workers.map((w) => row(w.lost ? "lost" : "", "td", [
      name(w), w.slots, percent(w.occupancy), flops(w.flops), ...[w.bytes_read, w.bytes_written, w.memory].map(bytes),
    ])),
  ];
}

function progressText(job) {
  if (job.check_progress != null) return `${job.progress === null ? "" : "computed; "}${percent(job.check_progress)} checked`;
  if (job.progress === null) return `${plural(job.tasks, "task")} done`;
  const resumed = job.flops_resumed ? `, ${percent(job.flops_resumed / job.flops)} by earlier runs` : "";
  if (!STOPPED.includes(job.state)) return `${percent(job.progress)} done${resumed}`;
  if (!job.resumes) return job.state === "lost" || !job.progress ? "nothing is kept" : `${percent(job.progress)} kept`;
  return `${job.state === "lost" ? "at most " : ""}${percent(job.progress)} kept; the same command resumes`;
}

function stepItem(job, { name, progress }) {
  const item = element("li", "", name, bar(progress));
  if (name === job.step) item.ariaCurrent = "step";
  return item;
}

function showSummary(job) {
  const running = job.state === "running";
  byId("job").className = job.state;
  say("title", `${job.operation}${job.out ? ` → ${job.out}` : ""}${job.run_id ? ` (${job.run_id})` : ""}`);
  say("state", running && job.phase ? `running: ${job.step ? `${job.step}, ` : ""}${job.phase}` : job.state);
  const operands = Object.entries(job.operands).map(([name, place]) => `${name}: ${place ?? "in memory"}`);
  byId("operands").replaceChildren(...operands.map((text) => element("span", "", text)));

  const [done, share] = [progressText(job), job.check_progress ?? job.progress];
  const left = running && job.seconds_left !== null ? `, about ${duration(Math.ceil(job.seconds_left))} left` : "";
  byId("progress").firstChild.style.width = percent(share ?? 0);
  byId("progress").ariaValueNow = share === null ? null : Math.floor(100 * share);
  say("done", done);
  byId("steps").replaceChildren(...(job.steps ?? []).map((step) => stepItem(job, step)));
  say("left", `${duration(job.seconds)} ${running ? `gone${left}` : "in all"}`);
  document.title = `${running ? done : job.state} · ${job.operation} · dcgemm`;

  byId("error").hidden = !say("error", job.state === "lost" ? LOST : (job.error ?? ""));
  byId("verification").hidden = !say("verification", job.error ? "" : (job.verification ?? ""));
  const [cause, ...advice] = (job.limit?.sentence ?? (running ? "What limits it: not known yet." : "")).split(":");
  const limit = byId("limit");
  limit.hidden = !cause || job.state === "lost";
  limit.firstChild.textContent = `${cause}:`;
  limit.lastChild.textContent = advice.join(":");
  byId("advice").replaceChildren(...(job.advice ?? []).map((text) => element("li", "", text)));
  byId("figures").replaceChildren(...figures(job));
}

function showDetail(job) {
  const { map, timeline, workers, plan } = job.detail;
  // A dry run, or a call that found its result made, has nothing but its plan and its map.
  for (const id of ["figures", "activity", "staff"]) byId(id).hidden = !workers.length;
  byId("blocks").hidden = !map?.state.length;
  if (!byId("blocks").hidden) {
    const blocks = map.count ?? job.blocks;
    const grouped = blocks !== map.state.length ? ` in ${count(map.state.length)} cells` : "";
    say("map-title", map.of === "tasks" ? "Tasks" : "Output blocks");
    say("map-scale", `${count(blocks)}${map.triangle ? " computed," : ""}${grouped}, coloured by worker`);
    say("map-note", map.triangle ? "Only one triangle is computed. Each of its blocks also fills the cell opposite." : "");
    // A lost job sends no last event, so its blocks would show as computing for ever.
    const stop = (state) => (job.state === "lost" && state === COMPUTING ? WAITING : state);
    drawMap(byId("map"), { ...map, state: map.state.map(stop) });
    byId("map-legend").replaceChildren(...mapLegend(map));
  }
  drawTimeline(byId("timeline"), timeline, job.seconds);
  byId("planned").hidden = !plan;
  byId("plan").replaceChildren(...plan.split("\n").map((line) => element("span", "", line)));
  say("unlisted", job.workers > workers.length ? `the first ${workers.length} of ${count(job.workers)}` : "");
  byId("workers").replaceChildren(...workerRows(workers));
}

function show(job) {
  shown = job;
  byId("job").hidden = false;
  showSummary(job);
  showDetail(job);
}

// Links are kept from one update to the next, so that a click or the focus is never lost.
function showTabs(jobs, chosen) {
  const nav = byId("jobs");
  const tabs = (jobs.length > 1 ? jobs : []).map((job) => {
    const name = element("span", "", job.operation, job.out ? ` → ${fileName(job.out)}` : "");
    const tab = byId(`tab-${job.id}`) ?? element("a", "", name, element("small", ""));
    tab.lastChild.textContent = job.state === "running" && job.progress !== null ? percent(job.progress) : job.state;
    return Object.assign(tab, { id: `tab-${job.id}`, href: `#${job.id}`, className: job.state, ariaCurrent: job === chosen });
  });
  if (tabs.length !== nav.children.length || tabs.some((tab, at) => tab !== nav.children[at])) {
    nav.replaceChildren(...tabs);
  }
}

// The job that was clicked; else the running one that is in view, or the newest that runs, or the newest.
function choose(jobs) {
  const running = jobs.filter((job) => job.state === "running");
  const named = (among, id) => among.find((job) => job.id === id);
  return named(jobs, location.hash.slice(1)) ?? named(running, shown?.id) ?? running[0] ?? jobs[0];
}

// With `after`, the server holds the request until it has news, so no timer is needed: a hidden tab's would be slow.
async function fetchJobs(id, after) {
  const query = new URLSearchParams({ job: id ?? "", viewer: VIEWER, after: after ?? "" });
  return (await fetch(`dcgemm.json?${query}`, { signal: AbortSignal.timeout(6000) })).json();
}

// Returns the serial number of what it shows.
async function refresh(after) {
  let { jobs, serial } = await fetchJobs(shown?.id, after);
  if (jobs.length && !choose(jobs).detail) ({ jobs, serial } = await fetchJobs(choose(jobs).id));
  const job = choose(jobs);
  const silent = job?.state === "running" && job.age > SILENT;
  say("notice", !job ? "There is no job yet." : silent ? `No news from this job for ${duration(job.age)}.` : "");
  showTabs(jobs, job);
  if (job?.detail) show(job);
  return serial;
}

// A refused connection means that the server's process has ended; a timeout, that it may be frozen.
function showSilence(error) {
  const gone = error.name === "TypeError";
  if (gone && given.own && shown?.state === "running") show({ ...shown, state: "lost" });
  const server = given.own ? "The process" : "The scheduler";
  say("notice", `${server} ${gone && given.own ? "has ended" : "does not answer"}. This is the last that it said.`);
  return gone && given.own;
}

addEventListener("resize", () => shown && showDetail(shown));
if (given.jobs) {
  show(given.jobs[0]);
  say("notice", `Report of a job that began on ${new Date(1000 * shown.started).toLocaleString()}`);
} else {
  byId("json").hidden = false;
  byId("dask").hidden = !given.within_dask;
  addEventListener("hashchange", () => refresh().catch(showSilence));
  for (let serial; ; ) {
    try {
      serial = await refresh(serial);
    } catch (error) {
      if (showSilence(error)) break;
      await new Promise((resume) => setTimeout(resume, RETRY));
    }
  }
}
