// The larger view of one photo. Only the chosen detection has a label, so none hides an object.

import { $, captionOf, draw, element, paint, say } from "./boxes.js";

const MOST_ZOOM = 8;
const CHOSEN_SHARE = 0.4; // of the view that a small box is enlarged to fill

const viewer = $("#viewer");
const [stage, frame, list] = [".stage", ".frame", "ol"].map((part) => $(part, viewer));
let shown = null; // the photo
let drawn; // its result that is on show, or null while there is no current one

export function view(photo) {
  shown = photo;
  drawn = undefined;
  $("h2", viewer).textContent = photo.name;
  $("img", viewer).src = photo.picture;
  frame.style.setProperty("--ratio", $(".frame", photo.card).style.getPropertyValue("--ratio"));
  viewer.showModal();
}

// `notice` says why the photo has no current result. Its older boxes are then not shown.
export function update(photo, notice) {
  if (photo !== shown || !viewer.open) return;
  say($(".status", viewer), notice);
  const result = notice ? null : photo.result;
  if (result === drawn) return;
  drawn = result;
  if (list.contains(document.activeElement)) $(".close", viewer).focus(); // the list is replaced
  redraw(result ?? { detections: [] });
  if (result?.detections.length === 0) {
    list.append(element("li", "Nothing above the threshold.", "quiet"));
  }
  list.scrollTo(0, 0);
  stage.scrollTo(0, 0);
}

function redraw(result) {
  const marks = draw($(".boxes", viewer), result);
  const buttons = result.detections.map((found, index) => {
    const [x1, y1, x2, y2] = found.box.map(Math.round);
    const button = paint(element("button", captionOf(found)), found.class_id);
    button.append(element("span", `${x2 - x1} × ${y2 - y1} at ${x1}, ${y1}`, "quiet"));
    button.onclick = () => choose(button.ariaPressed === "true" ? -1 : index);
    $(".box", marks[index]).onclick = () => (button.focus(), button.click());
    return button;
  });

  function choose(chosen) {
    marks.forEach((mark, index) => {
      mark.classList.toggle("chosen", index === chosen);
      mark.classList.toggle("faded", chosen >= 0 && index !== chosen);
      buttons[index].ariaPressed = String(index === chosen);
    });
    frame.style.setProperty("--zoom", 1);
    if (chosen < 0) return;
    const box = $(".box", marks[chosen]);
    const share = Math.max(box.offsetWidth / stage.clientWidth, box.offsetHeight / stage.clientHeight);
    frame.style.setProperty("--zoom", Math.min(Math.max(CHOSEN_SHARE / share, 1), MOST_ZOOM));
    box.scrollIntoView({ block: "center", inline: "center" });
  }

  const items = buttons.map((button) => {
    const item = element("li");
    item.append(button);
    return item;
  });
  list.replaceChildren(...items);
  choose(-1);
}

$(".close", viewer).onclick = () => viewer.close();
viewer.onkeydown = (event) => {
  const step = { ArrowDown: 1, ArrowUp: -1 }[event.key];
  if (!step || event.target === stage) return; // there the arrows scroll
  event.preventDefault();
  const buttons = [...list.querySelectorAll("button")];
  const next = buttons[buttons.indexOf(event.target) + step];
  next?.focus();
  if (next?.ariaPressed === "false") next.click();
};
