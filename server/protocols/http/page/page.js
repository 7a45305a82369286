// Sends each photo to /v1/detect, and lays the boxes over the picture that the server saw. Names,
// labels and messages reach the document only through textContent.

import { $, draw, element, paint, say, thinLabels } from "./boxes.js";
import { choicesOf, describe } from "./models.js";
import { ask } from "./requests.js";
import * as snippets from "./snippets.js";
import * as viewer from "./viewer.js";

const STAGES = ["intake", "queue", "decode", "network"];
const GRIDS = [2, 3, 4, 6];
const COUNTS = [1, 10, 100, 1000];
const POLL_MILLISECONDS = 2000;
const POLL_SECONDS = 5; // after which the server counts as hung
const DETECT_SECONDS = 30; // and a second more for every SLOW_UPLOAD bytes
const SLOW_UPLOAD = 100_000;

let server = null; // the last reply of /v1/models
let choices = new Map(); // of models, from that reply
let reachable = false;
let polls = 0;
let nextPoll = null;
let token = ""; // kept in memory only
let photos = []; // newest first: {file, name, folder, card, asked, result, error, timeouts, picture}
let sending = null; // the photo whose request is under way
let justRemoved = false; // by the last click

// Runs again and again, so that the page follows a restart or a reload of the models.
async function connect() {
  clearTimeout(nextPoll);
  const poll = ++polls;
  const reply = await ask("v1/models", { token, seconds: POLL_SECONDS });
  if (poll !== polls) return; // a token was entered meanwhile
  nextPoll = setTimeout(connect, POLL_MILLISECONDS);
  const locked = reply.error?.code === "unauthenticated";
  reachable = !reply.error;
  $("#sign-in").hidden = !locked;
  say($("#problem"), locked && !token ? "" : reply.error?.message);
  if (reply.error) {
    say($("#device"), locked ? "This server needs a token." : "Connecting…");
    return showWaiting();
  }
  say($("#device"), `Version ${reply.server_version} on ${reply.device}`);
  if (JSON.stringify(reply) !== JSON.stringify(server)) {
    server = reply;
    showServer();
  }
  for (const photo of photos) if (isPassing(photo.error)) photo.asked = null;
  send();
}

function isPassing(error) {
  return error?.retryable || error?.code === "unauthenticated";
}

function showServer() {
  const model = $("#model").value;
  const { models, default_model, limits } = server;
  choices = choicesOf(models);
  const names = [...choices].map(([name, { caption }]) => new Option(caption, name));
  offer($("#model"), names, default_model);
  const grids = GRIDS.filter((side) => side * side < limits.max_crops);
  const tiles = grids.map((side) => new Option(`${side} × ${side}`, `${side}x${side}`));
  offer($("#tiles"), [new Option("Off", ""), ...tiles], "");
  const counts = new Set(COUNTS.map((count) => Math.min(count, limits.max_detections)));
  const most = [...counts].map((count) => new Option(count));
  offer($("#most"), [new Option("The model's default", ""), ...most], "");
  $("#settings").disabled = false;
  $("#call").hidden = false;
  if ($("#model").value !== model) resetThreshold();
  refresh();
}

// Keeps the user's choice, if it is still there to choose.
function offer(select, options, usual) {
  const wanted = select.length ? [select.value, usual] : [usual];
  select.replaceChildren(...options);
  const values = options.map(({ value }) => value);
  select.value = wanted.find((value) => values.includes(value)) ?? values[0];
}

function currentModel() {
  return choices.get($("#model").value).model;
}

// A model's own default may be meant for scoring it, and far too low to look at.
function resetThreshold() {
  $("#threshold").value = Math.max(currentModel().defaults.min_score, 0.5);
}

function parameters() {
  return {
    model: $("#model").value,
    min_score: $("#threshold").value,
    ...($("#most").value && { max_detections: $("#most").value }),
    ...($("#tiles").value && { tiles: $("#tiles").value }),
  };
}

function showCall() {
  const chosen = photos.filter(({ folder }) => !folder);
  const listed = chosen.map(({ name, file }) => ({ name, size: file.size }));
  const files = listed.length ? listed : [{ name: "photo.jpg", size: 0 }];
  const write = snippets[$("#languages :checked").value];
  $("#snippet").textContent = write({ files, parameters: parameters(), locked: !!token, server });
  const renamed = chosen.filter(({ name, file }) => name !== file.name).map(({ name }) => name);
  const advice = `Some photos share a name. Put the real path in place of ${renamed.join(", ")}.`;
  say($("#renamed"), renamed.length ? advice : "");
  $("#copy").textContent = "Copy";
}

function refresh() {
  if (server) {
    say($("#about-model"), describe(currentModel()));
    $("#threshold-value").value = Number($("#threshold").value).toFixed(2);
    showCall();
  }
  send();
}

function question() {
  return JSON.stringify([parameters(), server]);
}

// One request at a time, always with the latest settings: a dragged slider cannot pile them up,
// a late answer cannot replace a newer one, and no photo's time includes waiting for another.
async function send() {
  showWaiting();
  if (sending) return;
  while (reachable && (sending = photos.find(({ asked }) => asked !== question()))) {
    const asked = question();
    showWaiting();
    show(sending, await detect(sending));
    sending.asked = asked;
  }
  sending = null;
  showWaiting();
}

function showWaiting() {
  for (const photo of photos) {
    const waiting = photo.asked !== question();
    const turn = photo === sending ? "Detecting…" : "Waiting for its turn…";
    const status = reachable ? turn : "Waiting for the server…";
    photo.card.ariaBusy = String(waiting);
    // A status over a picture would make the page jump at each step of the slider.
    say($(".status", photo.card), waiting && !(reachable && photo.result) ? status : "");
    viewer.update(photo, waiting ? status : photo.error?.message);
  }
}

async function detect(photo) {
  const { file } = photo;
  const message = await obstacle(photo);
  if (message) return { error: { message } };
  const form = new FormData();
  for (const [name, value] of Object.entries(parameters())) form.append(name, value);
  form.append("image", file);
  // A slow model is not a hung one, so each timeout doubles the time allowed.
  const seconds = (DETECT_SECONDS + Math.floor(file.size / SLOW_UPLOAD)) * 2 ** photo.timeouts;
  const answer = await ask("v1/detect", { token, body: form, seconds });
  if (answer.error || photo.picture) return answer;
  const alone = new FormData();
  alone.append("image", file);
  const { picture, error } = await ask("v1/picture", { token, body: alone, seconds });
  if (error) return { error };
  if (photos.includes(photo)) {
    photo.picture = $("img", photo.card).src = URL.createObjectURL(picture);
  }
  return answer;
}

// To `fetch`, a file that cannot be read and a server that cannot be reached look the same.
async function obstacle({ file, folder }) {
  if (folder) return "this is a folder; open it and drop the photos in it";
  const most = Math.min(server.limits.max_image_bytes, server.limits.max_request_bytes);
  if (file.size > most) {
    const [size, limit] = [file.size, most].map((bytes) => bytes.toLocaleString("en"));
    return `the file has ${size} bytes; the limit is ${limit}`;
  }
  const unreadable = "the file cannot be read; if it has moved or changed, drop it again";
  return file.slice(0, 1).arrayBuffer().then(() => null, () => unreadable);
}

function show(photo, { error, results, timing }) {
  const { card } = photo;
  photo.result = error ? null : results[0];
  photo.error = error;
  if (error?.late) photo.timeouts++;
  say($(".error", card), error?.message);
  // A failure takes away the boxes, which were for other settings, but never the picture.
  for (const part of [".enlarge", ".mount"]) $(part, card).hidden = !photo.picture;
  for (const part of [".found", "footer"]) $(part, card).hidden = !!error;
  if (error) return $(".boxes", card).replaceChildren();
  const { width, height, detections } = photo.result;
  $(".size", card).textContent = `${width} × ${height}`;
  $(".frame", card).style.setProperty("--ratio", width / height);
  const marks = draw($(".boxes", card), photo.result);
  thinLabels($(".boxes", card));
  $(".found", card).replaceChildren(...legendOf(detections, marks));
  showTiming(card, timing);
}

function legendOf(detections, marks) {
  if (!detections.length) return [element("li", "Nothing above the threshold.", "quiet")];
  return [...new Set(detections.map(({ label }) => label))].map((label) => {
    const kin = detections.filter((found) => found.label === label);
    const item = paint(element("li", `${label} × ${kin.length}`), kin[0].class_id);
    const others = marks.filter((_, index) => detections[index].label !== label);
    item.onpointerenter = () => others.forEach((mark) => mark.classList.add("faded"));
    item.onpointerleave = () => others.forEach((mark) => mark.classList.remove("faded"));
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

function add(files, folders = []) {
  const taken = new Set(photos.map(({ name }) => name));
  const added = [...files].map((file, index) => {
    const card = $("#card").content.firstElementChild.cloneNode(true);
    const name = unusedName(file.name, taken);
    const photo = { file, name, folder: folders[index], card, asked: null, timeouts: 0 };
    taken.add(name);
    $(".name", card).textContent = $(".name", card).title = name;
    $(".enlarge", card).onclick = $(".mount", card).onclick = () => {
      $(".enlarge", card).focus({ preventScroll: true }); // where closing the view returns to
      viewer.view(photo);
      showWaiting();
    };
    new ResizeObserver(([{ target }]) => thinLabels(target)).observe($(".boxes", card));
    $(".remove", card).onclick = () => remove(photo);
    return photo;
  });
  photos = [...added, ...photos];
  $("#photos").prepend(...added.map(({ card }) => card));
  refresh();
}

// A browser gives no paths, so a second `a.jpg` becomes `a (2).jpg`, here and in the copied call.
function unusedName(name, taken) {
  let unused = name;
  for (let n = 2; taken.has(unused); n++) unused = name.replace(/(\.\w+)?$/, ` (${n})$&`);
  return unused;
}

function remove(photo) {
  const neighbour = photo.card.nextElementSibling ?? photo.card.previousElementSibling;
  (neighbour ? $(".remove", neighbour) : $("#files")).focus({ preventScroll: true });
  URL.revokeObjectURL(photo.picture);
  photo.card.remove();
  photos = photos.filter((other) => other !== photo);
  justRemoved = true;
  refresh();
}

// The second half of a double click on × would land on whatever has moved into its place.
function ignoreDoubleRemoval(event) {
  justRemoved &&= event.detail > 1;
  if (!justRemoved) return;
  event.preventDefault();
  event.stopPropagation();
}

async function copy() {
  // The clipboard API is missing on plain HTTP to another machine.
  getSelection().selectAllChildren($("#snippet"));
  const writing = navigator.clipboard?.writeText($("#snippet").textContent);
  const copied = (await writing?.then(() => true, () => false)) || document.execCommand("copy");
  $("#copy").textContent = copied ? "Copied" : "Press Ctrl+C";
  if (copied) getSelection().removeAllRanges();
}

$("#model").onchange = () => {
  resetThreshold();
  refresh();
};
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
  connect();
};
document.addEventListener("click", ignoreDoubleRemoval, { capture: true });
document.onpaste = (event) => add(event.clipboardData.files);
document.ondragover = document.ondragleave = document.ondrop = (event) => {
  event.preventDefault();
  document.body.classList.toggle("dragging", event.type === "dragover");
  if (event.type !== "drop") return;
  const items = [...event.dataTransfer.items].filter(({ kind }) => kind === "file");
  add(event.dataTransfer.files, items.map((item) => item.webkitGetAsEntry()?.isDirectory));
};
connect();
