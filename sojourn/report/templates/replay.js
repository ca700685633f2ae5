"use strict";
const element = (id) => document.getElementById(id);
const { scene, outcomes, attempts: rows } = JSON.parse(element("data").textContent);
const COLOURS = {
  idle: "#aab2bd", download: "#56b4e9", training: "#0072b2", waiting: "#e69f00", upload: "#009e73", lost: "#d55e00",
};

// An attempt that was lost never reached its later phases, and those have no times.
const attempts = rows.map(([round, vehicle, start, downloaded, trained, upload, end, outcome]) => {
  const edges = [start, downloaded ?? end, trained ?? end, upload ?? end, end];
  const phases = ["download", "training", "waiting", "upload"].map((name, i) => [name, edges[i], edges[i + 1]]);
  return { round, vehicle, start, end, phases, outcome: outcomes[outcome] };
});
const rounds = [...Map.groupBy(attempts, (attempt) => attempt.round)].sort((a, b) => a[0] - b[0]);
const starts = rounds.map(([, its]) => its.reduce((first, a) => Math.min(first, a.start), Infinity));

const places = [...scene.units_m];
for (const frame of scene.radius_m ? [] : scene.vehicles) {
  for (let i = 0; i < frame.length; i += 3) places.push([frame[i + 1], frame[i + 2]]);
}
const [west, east, south, north] = [0, 1].flatMap((axis) => [
  places.reduce((least, place) => Math.min(least, place[axis]), Infinity) - 1.1 * (scene.radius_m ?? 2),
  places.reduce((most, place) => Math.max(most, place[axis]), -Infinity) + 1.1 * (scene.radius_m ?? 2),
]);

function positionsAt(time) {
  const index = Math.max(0, scene.times_s.findLastIndex((t) => t <= time));
  const [here, next] = [index, index + 1].map((k) => {
    const frame = scene.vehicles[k] ?? [], found = new Map();
    for (let i = 0; i < frame.length; i += 3) found.set(frame[i], [frame[i + 1], frame[i + 2]]);
    return found;
  });
  const gap = scene.times_s[index + 1] - scene.times_s[index];
  const share = gap <= 2 ? (time - scene.times_s[index]) / gap : 0; // else corners would be cut
  for (const [vehicle, [x, y]] of here) {
    const [toX, toY] = next.get(vehicle) ?? [x, y];
    if (Math.hypot(toX - x, toY - y) < 150) here.set(vehicle, [x + share * (toX - x), y + share * (toY - y)]);
  }
  return here;
}

function drawMap(time) {
  const { width, height } = element("map"), pen = element("map").getContext("2d");
  const scale = Math.min(width / (east - west), height / (north - south));
  const at = (x, y) => [width / 2 + scale * (x - (west + east) / 2), height / 2 - scale * (y - (south + north) / 2)];
  const disc = (place, radius, colour) => {
    pen.beginPath();
    pen.arc(...at(...place), radius, 0, 2 * Math.PI);
    pen.fillStyle = colour;
    pen.fill();
  };
  pen.clearRect(0, 0, width, height);
  for (const unit of scene.units_m) disc(unit, scale * (scene.radius_m ?? 0), "#0072b214");
  pen.beginPath();
  for (const street of scene.streets_m) {
    for (let i = 0; i < street.length; i += 2) pen[i ? "lineTo" : "moveTo"](...at(street[i], street[i + 1]));
  }
  Object.assign(pen, { strokeStyle: "#cfd5dd", lineWidth: 3 }).stroke();
  // A trace has no streets, but where its vehicles went shows them.
  pen.fillStyle = "#cfd5dd";
  for (const frame of scene.streets_m.length ? [] : scene.vehicles) {
    for (let i = 0; i < frame.length; i += 3) pen.fillRect(...at(frame[i + 1], frame[i + 2]), 3, 3);
  }

  const doing = new Map();
  for (const attempt of attempts) {
    if (attempt.start <= time && time < attempt.end) {
      doing.set(attempt.vehicle, attempt.phases.findLast(([, from]) => from <= time)[0]);
    }
  }
  for (const [vehicle, place] of positionsAt(time)) disc(place, doing.has(vehicle) ? 9 : 6, COLOURS[doing.get(vehicle) ?? "idle"]);
  pen.fillStyle = "#1c2430";
  for (const [x, y] of scene.units_m.map((unit) => at(...unit))) pen.fillRect(x - 8, y - 8, 16, 16);
}

function drawTimeline(index, time) {
  const { width, height } = element("timeline"), pen = element("timeline").getContext("2d");
  const [number, its] = rounds[index], start = starts[index];
  const end = its.reduce((last, attempt) => Math.max(last, attempt.end), start + 0.01);
  const x = (t) => 70 + ((width - 260) * (t - start)) / (end - start);
  const row = Math.min(40, (height - 40) / its.length);
  pen.clearRect(0, 0, width, height);
  Object.assign(pen, { font: "22px system-ui, sans-serif", textBaseline: "middle" });
  const write = (text, left, top, colour) => Object.assign(pen, { fillStyle: colour }).fillText(text, left, top);
  its.toSorted((a, b) => a.start - b.start || a.end - b.end).forEach((attempt, i) => {
    for (const [name, from, to] of attempt.phases) {
      Object.assign(pen, { fillStyle: COLOURS[name] }).fillRect(x(from), (i + 0.12) * row, x(to) - x(from), 0.76 * row);
    }
    if (row >= 18) write(attempt.vehicle, 4, (i + 0.5) * row, "#566170");
    if (attempt.outcome !== "delivered") write(row >= 18 ? attempt.outcome : "×", x(attempt.end) + 8, (i + 0.5) * row, COLOURS.lost);
  });
  for (let tick = 0; tick <= 4; tick++) {
    const t = start + (tick * (end - start)) / 4;
    write(`${t.toFixed(1)} s`, x(t) - 30, height - 16, "#566170");
  }
  Object.assign(pen, { fillStyle: "#1c2430" }).fillRect(x(time), 0, 2, height - 36);
  element("round").value = index;
  element("number").textContent = `round ${number}`;
}

function show(time) {
  element("time").value = time;
  element("clock").textContent = `${time.toFixed(1)} s`;
  drawMap(time);
  if (rounds.length) drawTimeline(Math.max(0, starts.findLastIndex((start) => start <= time)), time);
}

let lastFrameMs = null;
function play(nowMs) {
  if (lastFrameMs === null) return;
  const time = element("time").valueAsNumber + Math.max(0, nowMs - lastFrameMs) / 200; // five times life
  lastFrameMs = nowMs;
  show(time > Number(element("time").max) ? 0 : time);
  requestAnimationFrame(play);
}

element("play").onclick = () => {
  lastFrameMs = lastFrameMs === null ? performance.now() : null;
  element("play").textContent = lastFrameMs === null ? "Play" : "Pause";
  requestAnimationFrame(play);
};
element("time").oninput = () => show(element("time").valueAsNumber);
element("round").max = rounds.length - 1;
element("round").oninput = () => show(starts[element("round").valueAsNumber]);
for (const [name, colour] of Object.entries(COLOURS)) {
  const dot = document.createElement("i");
  dot.style.background = colour;
  element("key").append(dot, name);
}
const middle = rounds.length >> 1;
show(rounds.length ? (starts[middle] + (starts[middle + 1] ?? Number(element("time").max))) / 2 : 0);
