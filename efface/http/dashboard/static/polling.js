// Keeps the element #live current.

import { fetchPage, getElement } from "./pages.js";

const REFRESH_INTERVAL_MS = 2000;
const FETCH_TIMEOUT_MS = 10000;

/** Patches `current` to match `updated`, preserving focus, selection and what is checked or open. */
function patchNode(current, updated) {
  if (current.isEqualNode(updated) || current.ariaBusy) return;
  if (current.nodeName !== updated.nodeName) return current.replaceWith(updated);
  if (current.nodeType !== Node.ELEMENT_NODE) {
    current.nodeValue = updated.nodeValue;
    return;
  }
  if (current.nodeName === "DETAILS") updated.open = current.open;
  for (const name of current.getAttributeNames()) {
    if (!updated.hasAttribute(name)) current.removeAttribute(name);
  }
  for (const { name, value } of updated.attributes) current.setAttribute(name, value);
  // Rows have ids, so that a new one pushes the others down instead of taking over their links.
  let cursor = current.firstChild;
  for (const node of [...updated.childNodes]) {
    const matchingChild = node.id && [...current.children].find(({ id }) => id === node.id);
    if (matchingChild) cursor = removeUpTo(cursor, matchingChild);
    if (cursor && cursor.id === node.id) {
      const next = cursor.nextSibling;
      patchNode(cursor, node);
      cursor = next;
    } else {
      current.insertBefore(node, cursor);
    }
  }
  removeUpTo(cursor, null);
}

function removeUpTo(node, end) {
  while (node && node !== end) {
    const next = node.nextSibling;
    node.remove();
    node = next;
  }
  return node;
}

export function startPolling(live) {
  const toggle = getElement("updates");
  let paused = false;
  let isFetching = false;
  let timer;

  async function refresh() {
    if (isFetching) return;
    clearTimeout(timer);
    const startedAt = performance.now();
    if (!paused && !document.hidden) {
      isFetching = true;
      try {
        const { ok, page } = await fetchPage(location.href, {
          headers: { "efface-refresh": "1" },
          signal: AbortSignal.timeout(FETCH_TIMEOUT_MS),
        });
        const updated = ok && page.getElementById("live");
        if (updated && !paused) patchNode(live, updated);
        getElement("stale").hidden = Boolean(updated);
      } catch {
        getElement("stale").hidden = false;
      }
      isFetching = false;
      updateToggleLabel();
    }
    // Poll less often when the page is slow to render.
    const elapsedMs = Math.min(performance.now() - startedAt, FETCH_TIMEOUT_MS / 4);
    timer = setTimeout(refresh, Math.max(REFRESH_INTERVAL_MS, 4 * elapsedMs));
  }

  function updateToggleLabel() {
    toggle.textContent = paused ? "Paused" : getElement("stale").hidden ? "Live" : "Offline";
    toggle.classList.toggle("paused", paused);
  }

  toggle.hidden = false;
  toggle.addEventListener("click", () => {
    paused = !paused;
    updateToggleLabel();
    refresh();
  });
  document.addEventListener("visibilitychange", refresh);
  timer = setTimeout(refresh, REFRESH_INTERVAL_MS);
}
