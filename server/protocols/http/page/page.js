// Sends each photo to /v1/detect and lays the boxes over it. Names, labels and messages reach the
// document only through textContent.

import * as snippets from "./snippets.js";

const STAGES = ["intake", "queue", "decode", "network"];
const GRIDS = [2, 3, 4, 6];
const COUNTS = [1, 10, 100, 1000];

const $ = (selector, within = document) => within.querySelector(selector);

let server = null; // the reply of /v1/models
let token = ""; // kept in memory only
let photos = []; // newest first: {file, card, asked, result}
let sending = false;

function element(tag, text = "", className = "") {
  const made = document.createElement(tag);
  made.textContent = text;
  if (className) made.className = className;
  return made;
}

function say(where, message) {
  where.textContent = message ?? "";
  where.hidden = !message;
}

// Always gives a body; a failure of any kind is its `error`.
async function ask(path, body) {
  const headers = token ? { Authorization: `Bearer ${token}` } : {};
  try {
    const reply = await fetch(path, { method: body ? "POST" : "GET", body, headers });
    if (reply.status === 401) $("#sign-in").hidden = false;
    const notOurs = { error: { message: `the answer had status ${reply.status} and no JSON` } };
    return await reply.json().catch(() => notOurs);
  } catch {
    const message = `cannot ${body ? "read the file or " : ""}reach the server`;
    return { error: { message, retryable: true } };
  }
}

async function connect() {
  const reply = await ask("v1/models");
  if (reply.error) {
    const locked = reply.error.code === "unauthenticated";
    say($("#device"), locked ? "This server needs a token." : "Connecting…");
    say($("#problem"), locked && !token ? "" : reply.error.message);
    if (reply.error.retryable) setTimeout(connect, 1000);
    return;
  }
  server = reply;
  say($("#problem"), "");
  say($("#device"), `Version ${server.server_version} on ${server.device}`);
  $("#settings").disabled = false;
  $("#sign-in").hidden = true;
  $("#call").hidden = false;
  $("#model").replaceChildren(...server.models.map(({ name }) => new Option(name, name)));
  $("#model").value = server.default_model ?? server.models[0].name;
  const grids = GRIDS.filter((side) => side * side < server.limits.max_crops);
  const choices = grids.map((side) => new Option(`${side} × ${side}`, `${side}x${side}`));
  $("#tiles").replaceChildren(new Option("Off", ""), ...choices);
  const counts = new Set(COUNTS.map((count) => Math.min(count, server.limits.max_detections)));
  $("#most").replaceChildren(...[...counts].map((count) => new Option(count)));
  $("#most").value = Math.min(100, server.limits.max_detections);
  chooseModel();
}

function currentModel() {
  return server.models.find(({ name }) => name === $("#model").value);
}

function chooseModel() {
  const { input_width, input_height, labels, engine, defaults } = currentModel();
  const input = `${input_width} × ${input_height} input`;
  say($("#about-model"), `${input}, ${labels.length} labels, ${engine} engine`);
  // A model's own default may be meant for scoring it, and far too low to look at.
  $("#threshold").value = Math.max(defaults.min_score, 0.5);
  refresh();
}

function parameters() {
  return {
    model: $("#model").value,
    min_score: $("#threshold").value,
    max_detections: $("#most").value,
    ...($("#tiles").value && { tiles: $("#tiles").value }),
  };
}

function showCall() {
  const names = photos.length ? photos.map(({ file }) => file.name) : ["photo.jpg"];
  const write = snippets[$("#languages :checked").value];
  const call = { names, parameters: parameters(), locked: !!token, grpcPort: server.grpc_port };
  $("#snippet").textContent = write(call);
  $("#copy").textContent = "Copy";
}

// One request at a time, always with the latest settings: a dragged slider cannot pile them up,
// a late answer cannot replace a newer one, and no photo's time includes waiting for another.
async function refresh() {
  if (!server) return;
  $("#threshold-value").value = Number($("#threshold").value).toFixed(2);
  showCall();
  const stale = (photo) => photo.asked !== JSON.stringify(parameters());
  for (const photo of photos.filter(stale)) photo.card.ariaBusy = "true";
  if (sending) return;
  sending = true;
  for (let photo; (photo = photos.find(stale)); ) {
    photo.asked = JSON.stringify(parameters());
    show(photo, await detect(photo.file));
    photo.card.ariaBusy = String(stale(photo));
  }
  for (const photo of photos) photo.card.ariaBusy = "false";
  sending = false;
}

async function detect(file) {
  const most = Math.min(server.limits.max_image_bytes, server.limits.max_request_bytes);
  if (file.size > most) {
    const [size, limit] = [file.size, most].map((bytes) => bytes.toLocaleString("en"));
    return { error: { message: `the file has ${size} bytes; the limit is ${limit}` } };
  }
  const form = new FormData();
  for (const [name, value] of Object.entries(parameters())) form.append(name, value);
  form.append("image", file);
  return ask("v1/detect", form);
}

function show(photo, { error, results, timing }) {
  const { card } = photo;
  say($(".error", card), error?.message);
  for (const part of [".mount", ".found", "footer"]) $(part, card).hidden = !!error;
  photo.result = error ? null : results[0];
  showPicture(photo);
  const { width, height, detections = [] } = photo.result ?? {};
  // The best come last, and so lie on top.
  const boxes = detections.map((found) => boxOf(found, width, height)).reverse();
  $(".boxes", card).replaceChildren(...boxes);
  if (error) return;
  $(".size", card).textContent = `${width} × ${height}`;
  $(".frame", card).style.setProperty("--ratio", width / height);
  $(".found", card).replaceChildren(...legendOf(detections, boxes));
  showTiming(card, timing);
}

// A browser cannot show every format, and does not turn every format upright.
function showPicture({ card, result }) {
  const image = $("img", card);
  const differs = image.naturalWidth !== result?.width || image.naturalHeight !== result?.height;
  image.hidden = !!result && image.complete && differs;
  $(".note", card).hidden = !image.hidden;
}

function paint(made, classId) {
  made.style.setProperty("--hue", (classId * 137.508) % 360); // the golden angle parts neighbours
  return made;
}

function boxOf({ label, class_id, score, box: [x1, y1, x2, y2] }, width, height) {
  const box = paint(element("div", "", "box"), class_id);
  const shares = {
    left: x1 / width,
    top: y1 / height,
    width: (x2 - x1) / width,
    height: (y2 - y1) / height,
  };
  for (const [side, share] of Object.entries(shares)) box.style[side] = `${100 * share}%`;
  box.classList.toggle("at-top", shares.top < 0.07);
  box.classList.toggle("at-right", shares.left > 0.75);
  box.dataset.label = label;
  box.append(element("span", `${label} ${score.toFixed(2)}`));
  return box;
}

function legendOf(detections, boxes) {
  if (!detections.length) return [element("li", "Nothing above the threshold.", "quiet")];
  return [...new Set(detections.map(({ label }) => label))].map((label) => {
    const kin = detections.filter((found) => found.label === label);
    const item = paint(element("li", `${label} × ${kin.length}`), kin[0].class_id);
    const others = boxes.filter((box) => box.dataset.label !== label);
    item.onpointerenter = () => others.forEach((box) => box.classList.add("faded"));
    item.onpointerleave = () => others.forEach((box) => box.classList.remove("faded"));
    return item;
  });
}

function showTiming(card, timing) {
  const time = (stage) => timing[`${stage}_ms`].toFixed(timing[`${stage}_ms`] < 1 ? 2 : 1);
  const parts = STAGES.map((stage) => {
    const part = element("div", "", stage);
    part.style.flex = `${1000 * timing[`${stage}_ms`]} 0 0`;
    return part;
  });
  $(".bar", card).replaceChildren(...parts);
  $(".stages", card).replaceChildren(
    ...STAGES.map((stage) => element("li", `${stage} ${time(stage)}`, stage)),
    element("li", `total ${time("total")} ms`),
  );
}

function add(files) {
  const added = [...files].map((file) => {
    const card = $("#card").content.firstElementChild.cloneNode(true);
    const photo = { file, card, asked: null, result: null };
    const image = $("img", card);
    $(".name", card).textContent = $(".name", card).title = file.name;
    card.ariaBusy = "true";
    image.onload = image.onerror = () => showPicture(photo);
    image.src = URL.createObjectURL(file);
    $(".remove", card).onclick = () => {
      URL.revokeObjectURL(image.src);
      card.remove();
      photos = photos.filter((other) => other !== photo);
      refresh();
    };
    return photo;
  });
  photos = [...added, ...photos];
  $("#photos").prepend(...added.map(({ card }) => card));
  refresh();
}

async function copy() {
  // The clipboard API is missing on plain HTTP to another machine.
  getSelection().selectAllChildren($("#snippet"));
  const writing = navigator.clipboard?.writeText($("#snippet").textContent);
  const copied = (await writing?.then(() => true, () => false)) || document.execCommand("copy");
  $("#copy").textContent = copied ? "Copied" : "Press Ctrl+C";
  if (copied) getSelection().removeAllRanges();
}

$("#model").onchange = chooseModel;
$("#threshold").oninput = $("#most").onchange = $("#tiles").onchange = refresh;
$("#languages").onchange = showCall;
$("#copy").onclick = copy;
$("#files").onchange = ({ target }) => {
  add(target.files);
  target.value = ""; // so that the same file can be chosen again
};
$("#sign-in").onsubmit = (event) => {
  event.preventDefault();
  token = $("#token").value.trim();
  for (const photo of photos) photo.asked = null;
  connect();
};
document.onpaste = (event) => add(event.clipboardData.files);
document.ondragover = document.ondragleave = document.ondrop = (event) => {
  event.preventDefault();
  document.body.classList.toggle("dragging", event.type === "dragover");
  if (event.type === "drop") add(event.dataTransfer.files);
};
connect();
