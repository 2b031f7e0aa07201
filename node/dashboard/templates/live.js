// Keeps the page current: fetches it again, and replaces only the parts that have changed.

const PAUSE_MS = 2000;
const PATIENCE_MS = 20000;
const PARTS = "header, main > *";

const main = document.querySelector("main");
const gone = document.getElementById("gone");
// As the daemon sent them, whatever the reader has since opened.
let sent = sources(document);
let heard = new Date();

function sources(page) {
  return new Map([...page.querySelectorAll(PARTS)].map((part) => [part.id, part.outerHTML]));
}

function replace(old, fresh) {
  for (const details of old.querySelectorAll("details[id][open]")) {
    fresh.querySelector(`#${details.id}`)?.setAttribute("open", "");
  }
  const focused = [...old.querySelectorAll("a, summary")].indexOf(document.activeElement);
  old.replaceWith(fresh);
  fresh.querySelectorAll("a, summary")[focused]?.focus({ preventScroll: true });
}

// The daemon shows the newest job once none runs. A reader who was watching one stays with it.
function follow(page) {
  const address = new URL(location);
  const running = page.querySelector("main").dataset.running;
  if (!running || address.searchParams.has("job")) return;
  address.searchParams.set("job", running);
  history.replaceState(null, "", address);
}

function show(page) {
  follow(page);
  const received = sources(page);
  for (const id of sent.keys()) {
    if (!received.has(id)) document.getElementById(id).remove();
  }
  let previous = null;
  for (const fresh of page.querySelectorAll(PARTS)) {
    const inMain = fresh.parentElement.tagName === "MAIN";
    if (!sent.has(fresh.id)) {
      previous ? previous.after(fresh) : main.prepend(fresh);
    } else if (sent.get(fresh.id) !== received.get(fresh.id)) {
      replace(document.getElementById(fresh.id), fresh);
    }
    if (inMain) previous = document.getElementById(fresh.id);
  }
  document.title = page.title;
  sent = received;
}

function warn(problem) {
  const text = problem && `${problem} This page shows how things stood at ${heard.toLocaleTimeString()}, and keeps trying.`;
  if (gone.textContent !== text) gone.textContent = text;
  gone.hidden = !problem;
  document.body.classList.toggle("stale", Boolean(problem));
}

async function refresh() {
  let response, text;
  try {
    response = await fetch(location.href, { signal: AbortSignal.timeout(PATIENCE_MS) });
    text = await response.text();
  } catch {
    return warn("This site’s daemon does not answer.");
  }
  if (!response.ok) return warn(`The daemon cannot show this page (${text}).`);
  show(new DOMParser().parseFromString(text, "text/html"));
  heard = new Date();
  warn("");
}

follow(document);
for (;;) {
  await new Promise((resolve) => setTimeout(resolve, PAUSE_MS));
  if (!document.hidden) await refresh();
}
