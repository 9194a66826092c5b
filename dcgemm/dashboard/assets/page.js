// Shows the job that a report holds, or follows the scheduler's.

const POLL = 1000; // milliseconds
const SILENT = 10; // seconds without news, after which the page says so
const LOST = "Its client has gone, so the job has stopped. The same call will resume it.";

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
  const speed = ["Speed", rate(flops(job.flops_per_second)), `${flops(job.flops_computed)} done`];
  const retries = `storage ${count(job.storage_retries)}, work ${count(job.work_retries)}`;
  return [
    ...(job.flops ? [speed] : []),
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
  const row = (className, tag, cells) => element("tr", className, ...cells.map((cell) => element(tag, "", cell)));
  const name = ({ number, address, lost }) =>
    element("span", "", swatch(workerColour(number)), number, element("small", "", address, lost ? " (gone)" : ""));
  return [
    row("", "th", ["worker", "slots", "occupancy", "computed", "read", "written", "memory"]),
    ...workers.map((w) => row(w.lost ? "lost" : "", "td", [
      name(w), w.slots, percent(w.occupancy), flops(w.flops), ...[w.bytes_read, w.bytes_written, w.memory].map(bytes),
    ])),
  ];
}

function showSummary(job) {
  const running = job.state === "running";
  byId("job").className = job.state;
  say("title", `${job.operation}${job.out ? ` → ${job.out}` : ""}${job.run_id ? ` (${job.run_id})` : ""}`);
  say("state", running && job.phase ? `running: ${job.step ? `${job.step}, ` : ""}${job.phase}` : job.state);
  const operands = Object.entries(job.operands).map(([name, place]) => `${name}: ${place ?? "in memory"}`);
  byId("operands").replaceChildren(...operands.map((text) => element("span", "", text)));

  const done = job.progress === null ? `${plural(job.tasks, "task")} done` : `${percent(job.progress)} done`;
  const resumed = job.flops_resumed ? `, ${percent(job.flops_resumed / job.flops)} by earlier runs` : "";
  const left = running && job.seconds_left !== null ? `, about ${duration(Math.ceil(job.seconds_left))} left` : "";
  byId("progress").firstChild.style.width = percent(job.progress ?? 0);
  byId("progress").ariaValueNow = job.progress === null ? null : Math.floor(100 * job.progress);
  say("done", done + resumed);
  say("left", `${duration(job.seconds)} ${running ? `gone${left}` : "in all"}`);
  document.title = `${running ? done : job.state} · ${job.operation} · dcgemm`;

  byId("error").hidden = !say("error", job.state === "lost" ? LOST : (job.error ?? ""));
  byId("verification").hidden = !say("verification", job.error ? "" : (job.verification ?? ""));
  const [cause, ...advice] = (job.limit?.sentence ?? "").split(":");
  const limit = byId("limit");
  limit.hidden = !cause;
  limit.firstChild.textContent = `${cause}:`;
  limit.lastChild.textContent = advice.join(":");
  byId("figures").replaceChildren(...figures(job));
}

function showDetail(job) {
  const { map, timeline, workers, plan } = job.detail;
  // A dry run, or a call that found its result made, has nothing but its plan and its map.
  for (const id of ["figures", "activity", "staff"]) byId(id).hidden = !workers.length;
  byId("blocks").hidden = !map?.state.length;
  if (!byId("blocks").hidden) {
    const grouped = job.blocks > map.state.length ? ` in ${count(map.state.length)} cells` : "";
    say("map-scale", `${count(job.blocks)}${grouped}, coloured by worker`);
    drawMap(byId("map"), map);
    byId("map-legend").replaceChildren(...mapLegend(map));
  }
  drawTimeline(byId("timeline"), timeline, job.seconds);
  byId("planned").hidden = !say("plan", plan);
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

async function fetchJobs(id) {
  const answer = await fetch(`dcgemm.json?job=${encodeURIComponent(id)}`, { signal: AbortSignal.timeout(5000) });
  return (await answer.json()).jobs;
}

async function refresh() {
  let jobs;
  try {
    jobs = await fetchJobs(shown?.id);
    if (jobs.length && !choose(jobs).detail) jobs = await fetchJobs(choose(jobs).id);
  } catch {
    say("notice", "The scheduler does not answer. This is the last that it said.");
    return;
  }
  const job = choose(jobs);
  const silent = job?.state === "running" && job.age > SILENT;
  say("notice", !job ? "No jobs yet." : silent ? `No news from this job for ${duration(job.age)}.` : "");
  showTabs(jobs, job);
  if (job?.detail) show(job);
}

addEventListener("resize", () => shown && showDetail(shown));
if (given.jobs) {
  show(given.jobs[0]);
  say("notice", `Report of a job that began on ${new Date(1000 * shown.started).toLocaleString()}`);
} else {
  byId("json").hidden = false;
  byId("dask").hidden = !given.within_dask;
  addEventListener("hashchange", refresh);
  for (;;) {
    if (!document.hidden) await refresh();
    await new Promise((resume) => setTimeout(resume, POLL));
  }
}
