// Detections as elements to lay over a picture. Labels reach the document only through textContent.

const SMALL_SHARE = 0.12; // of the picture; a smaller box's keypoints would hide its object
const MOST_COVERED = 0.1; // of a box, by another box's label

export const $ = (selector, within = document) => within.querySelector(selector);

export function element(tag, text = "", className = "") {
  const made = document.createElement(tag);
  made.textContent = text;
  if (className) made.className = className;
  return made;
}

// Unchanged text is left alone, or a screen reader would announce it again.
export function say(where, message) {
  if (where.textContent !== (message ?? "")) where.textContent = message ?? "";
  where.hidden = !message;
}

export function paint(made, classId) {
  made.style.setProperty("--hue", (classId * 137.508) % 360); // the golden angle parts neighbours
  return made;
}

export function captionOf({ label, score }) {
  return `${label} ${score.toFixed(2)}`;
}

// Fills `layer`, and gives each detection's mark: its box and its keypoints.
export function draw(layer, { width, height, detections }) {
  const marks = detections.map((found) => markOf(found, width, height));
  layer.replaceChildren(...[...marks].reverse()); // the best come last, and so lie on top
  return marks;
}

// Hides each label that would cover a better one, or much of another box. Hovering shows it.
export function thinLabels(layer) {
  const boxes = [...layer.querySelectorAll(".box")].reverse();
  const outlines = boxes.map((box) => box.getBoundingClientRect());
  const labels = boxes.map((box) => $("span", box).getBoundingClientRect());
  const shown = [];
  labels.forEach((label, own) => {
    const hides = (outline, index) =>
      index !== own && overlap(label, outline) > MOST_COVERED * outline.width * outline.height;
    const crowded = shown.some((other) => overlap(label, other) > 0) || outlines.some(hides);
    boxes[own].classList.toggle("crowded", crowded);
    if (!crowded) shown.push(label);
  });
}

function overlap(one, other) {
  const width = Math.min(one.right, other.right) - Math.max(one.left, other.left);
  const height = Math.min(one.bottom, other.bottom) - Math.max(one.top, other.top);
  return Math.max(width, 0) * Math.max(height, 0);
}

function markOf(found, width, height) {
  const [x1, y1, x2, y2] = found.box;
  const box = place(element("div", "", "box"), {
    left: x1 / width,
    top: y1 / height,
    width: (x2 - x1) / width,
    height: (y2 - y1) / height,
  });
  box.classList.toggle("at-top", y1 / height < 0.07);
  box.classList.toggle("at-right", x1 / width > 0.75);
  box.classList.toggle("small", Math.max((x2 - x1) / width, (y2 - y1) / height) < SMALL_SHARE);
  box.append(element("span", captionOf(found)));
  const points = (found.keypoints ?? []).map(([x, y]) =>
    place(element("div", "", "keypoint"), { left: x / width, top: y / height }),
  );
  const mark = paint(element("div", "", "mark"), found.class_id);
  mark.append(box, ...points);
  return mark;
}

function place(made, shares) {
  for (const [side, share] of Object.entries(shares)) made.style[side] = `${100 * share}%`;
  return made;
}
