// The page is one more robot: it gets frames from a source and posts them to the same API.
// Text reaches the document only through `textContent` and `value`.

const $ = (id) => document.getElementById(id);
const STOP = 0, SHOWN_ACTIONS = 200, LARGEST_SIDE = 1280, MAP_SCALE = 4, HOUSE_PAUSE = 0.12;
let stopping = false, episode = null, house = null, previews = 0;

const pause = (seconds) => new Promise((resolve) => setTimeout(resolve, 1000 * seconds));
const png = (base64) => new Blob([Uint8Array.from(atob(base64), (c) => c.charCodeAt(0))], { type: "image/png" });
const element = (tag, properties) => Object.assign(document.createElement(tag), properties);

function say(text, fault = false) {
  $("status").textContent = text;
  $("status").className = fault ? "fault" : "";
}

async function call(method, path, body) {
  const headers = $("token").value ? { Authorization: `Bearer ${$("token").value.trim()}` } : {};
  if (body && !(body instanceof Blob)) [body, headers["Content-Type"]] = [JSON.stringify(body), "application/json"];
  const reply = await fetch(path, { method, headers, body, keepalive: method === "DELETE" }).catch(() => {
    throw new Error("The server does not answer.");
  });
  if (reply.status === 401) $("token-row").hidden = false;
  if (!reply.ok) throw new Error((await reply.json().catch(() => ({}))).detail ?? `HTTP ${reply.status}`);
  return reply.status === 204 ? null : reply.json();
}

function paint(picture, width, height) {
  const scale = Math.min(1, LARGEST_SIDE / Math.max(width, height));
  const canvas = Object.assign($("view"), { width: Math.round(width * scale), height: Math.round(height * scale) });
  canvas.getContext("2d").drawImage(picture, 0, 0, canvas.width, canvas.height);
}

function drawMap(places, yaw) {
  const { floor, route, goal, radius, metres_per_pixel } = house;
  const pen = Object.assign($("map"), { width: floor.width * MAP_SCALE, height: floor.height * MAP_SCALE }).getContext("2d");
  const trace = (points) => { pen.beginPath(); points.forEach((point) => pen.lineTo(...point)); };
  pen.scale(MAP_SCALE, MAP_SCALE);
  pen.drawImage(floor, 0, 0);
  Object.assign(pen, { strokeStyle: "#1b7f4b", fillStyle: "#1b7f4b30", lineWidth: 2, lineJoin: "round" });
  pen.arc(...goal, radius / metres_per_pixel, 0, 2 * Math.PI);
  pen.fill();
  trace(route);
  pen.stroke();
  pen.strokeStyle = pen.fillStyle = "#1f5fd0";
  trace(places);
  pen.stroke();
  pen.translate(...places.at(-1));
  pen.rotate(-yaw);
  trace([[0, -9], [6, 6], [0, 3], [-6, 6]]);
  pen.fill();
}

// A source has `next(action)`, which gives the frame after that action, or null at its end.
function houseSource() {
  if (!house) throw new Error("The house has not loaded yet.");
  const places = [];
  let actions = "", view;
  return {
    hfov: house.hfov,
    async next(action) {
      if (action) await pause(HOUSE_PAUSE);
      if ((actions += action ?? "").length > house.max_steps) return null;
      view = await call("GET", `${house.path}/view?routes=${house.routes}&actions=${actions}`);
      const frame = png(view.frame), picture = await createImageBitmap(frame);
      paint(picture, picture.width, picture.height);
      places.push(view.place);
      drawMap(places, view.yaw);
      return frame;
    },
    outcome: () => ` It is ${view.distance.toFixed(1)} m from the goal; success is a stop within ${house.radius} m.`,
  };
}

async function cameraSource(live) {
  const video = element("video", { muted: true, playsInline: true }), interval = $("interval").valueAsNumber || 0.5;
  const once = (event) => new Promise((resolve, reject) => {
    video.addEventListener(event, resolve, { once: true });
    video.onerror = () => reject(new Error("This browser cannot play that video."));
  });
  if (live) {
    if (!navigator.mediaDevices) throw new Error("Browsers allow a webcam only on localhost or over HTTPS.");
    video.srcObject = await navigator.mediaDevices.getUserMedia({ video: { facingMode: "environment" } });
    await video.play();
  } else {
    if (!$("file").files.length) throw new Error("Choose a video first.");
    video.src = URL.createObjectURL($("file").files[0]);
    await once("loadeddata");
  }
  let count = 0;
  return {
    hfov: $("hfov").valueAsNumber || null,
    async next() {
      const time = interval * count++;
      if (!live && time >= video.duration) return null;
      if (!live) {
        video.currentTime = time;
        await once("seeked");
      } else if (time) await pause(interval);
      paint(video, video.videoWidth, video.videoHeight);
      return new Promise((resolve) => $("view").toBlob(resolve, "image/jpeg", 0.95));
    },
    close: () => live ? video.srcObject.getTracks().forEach((track) => track.stop()) : URL.revokeObjectURL(video.src),
  };
}

function show(step) {
  [...$("shares").children].forEach((row, action) => {
    row.className = action === step.action ? "chosen" : "";
    row.children[1].value = step.probabilities[action];
    row.children[2].textContent = `${Math.round(100 * step.probabilities[action])}%`;
  });
  $("timing").textContent = `Step ${step.step}, in ${step.latency_ms.toFixed(0)} ms`;
  $("actions").append(element("li", { textContent: step.name }));
  if ($("actions").children.length > SHOWN_ACTIONS) $("actions").firstChild.remove();
}

async function walk(source) {
  const started = await call("POST", "episodes", { instruction: $("instruction").value, hfov: source.hfov });
  episode = started.id;
  Object.assign($("following"), { textContent: started.instruction, hidden: false });
  $("actions").replaceChildren();
  say("Running…");
  for (let count = 0, action; !stopping; count++) {
    const frame = await source.next(action);
    if (!frame) return `Ended after ${count} frames without a stop.`;
    const step = await call("POST", `episodes/${episode}/frames?step=${count}`, frame);
    show(step);
    if ((action = step.action) === STOP) return `The policy stopped at step ${count}.`;
  }
  return "Stopped by you.";
}

async function endEpisode() {
  const id = episode;
  episode = null;
  if (id) await call("DELETE", `episodes/${id}`).catch(() => {}); // it expires anyway
}

function setRunning(running) {
  $("settings").disabled = $("start").disabled = running;
  $("stop").disabled = !running;
  stopping = false;
}

async function start(event) {
  event.preventDefault();
  setRunning(true);
  let source, result;
  try {
    source = $("source").value === "house" ? houseSource() : await cameraSource($("source").value === "webcam");
    result = [await walk(source) + (source.outcome?.() ?? "")];
  } catch (error) {
    result = [error.message, true];
  }
  source?.close?.();
  await endEpisode();
  setRunning(false);
  say(...result);
}

async function preview() {
  const source = $("source").value, mine = ++previews;
  for (const part of document.querySelectorAll("[data-for]")) part.hidden = !part.dataset.for.includes(source);
  house = null;
  $("start").disabled = true;
  try {
    const { name, backbone, weights, device, rig, actions } = await call("GET", "model");
    $("model").textContent = `${name}: ${backbone}, ${weights}, on ${device}. Trained on ${rig.width}×${rig.height} `
      + `frames of ${rig.hfov}° from ${rig.camera_height} m up, with steps of ${rig.forward_step} m and ${rig.turn_angle}°.`;
    $("shares").replaceChildren(...actions.map((textContent) => {
      const row = element("div");
      row.append(element("span", { textContent }), element("progress", { value: 0, ariaLabel: textContent }), element("output"));
      return row;
    }));
    if (source === "house") {
      const path = `houses/${$("number").valueAsNumber || 0}`, routes = $("routes").value;
      const made = await call("GET", `${path}?routes=${routes}`), floor = await createImageBitmap(png(made.plan));
      if (mine !== previews) return;
      house = { ...made, path, routes, floor, hfov: rig.hfov };
      if ([$("instruction").dataset.offered, ""].includes($("instruction").value)) $("instruction").value = made.instruction;
      $("instruction").dataset.offered = made.instruction; // what the user typed is never replaced
      await houseSource().next();
    }
    if (mine === previews) say("Ready.");
  } catch (error) {
    if (mine === previews) say(error.message, true);
  }
  if (mine === previews) $("start").disabled = false;
}

$("form").addEventListener("submit", start);
$("stop").addEventListener("click", () => { stopping = true; });
for (const id of ["source", "number", "routes", "token"]) $(id).addEventListener("change", preview);
addEventListener("pagehide", endEpisode);
preview();
