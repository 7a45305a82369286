// Detections as elements to lay over a picture. Labels reach the document only through textContent.

const SMALL_SHARE = 0.12; // of the picture; a smaller box's label would hide its neighbours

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
