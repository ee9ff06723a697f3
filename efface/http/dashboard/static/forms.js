// Posts forms with fetch, so that what was typed or chosen stays in the browser.
//
// `data-in-place="ID"` marks a query, whose result replaces the content of the element ID.
// `data-action` marks a form or a button that changes something, and redirects when it succeeds.

import { fetchPage, getElement } from "./pages.js";

const ACTION_TIMEOUT_MS = 120000;

let editCount = 0;

const cloneTemplate = (id) => getElement(id).content.cloneNode(true);

function showIn(container, ...nodes) {
  container.replaceChildren(...nodes);
  container.focus();
}

/** Returns the response, or null if none arrived. */
async function postForm(form, body, signal) {
  form.ariaBusy = "true";
  try {
    return await fetchPage(form.getAttribute("action"), { method: "POST", body, signal });
  } catch {
    return null;
  } finally {
    form.ariaBusy = null;
  }
}

async function sendQuery(form, body) {
  const editCountAtSubmit = editCount;
  const result = (await postForm(form, body))?.page.getElementById("result");
  if (result && editCount !== editCountAtSubmit) return;
  showIn(getElement(form.dataset.inPlace), ...(result ?? cloneTemplate("unsent")).childNodes);
}

/** The service runs `body` at most once, so an unknown outcome is resolved by sending it again. */
async function sendAction(form, body) {
  const feedback = form.querySelector("[data-feedback]") ?? getElement("feedback");
  feedback.replaceChildren();
  const response = await postForm(form, body, AbortSignal.timeout(ACTION_TIMEOUT_MS));
  const error = response?.page.querySelector("#result [role=alert]");
  if (error && response.status < 500) return showIn(feedback, error);
  const notice = cloneTemplate("unconfirmed");
  notice.querySelector("[data-resend]").addEventListener("click", () => sendAction(form, body));
  showIn(feedback, ...(error ? [error] : []), notice);
}

function handleSubmit(event) {
  const { target: form, submitter } = event;
  const isAction = form.matches("[data-action]") || submitter?.matches("[data-action]");
  if (submitter?.matches("[data-download]") || !(isAction || form.dataset.inPlace)) return;
  event.preventDefault();
  if (!form.ariaBusy) (isAction ? sendAction : sendQuery)(form, new FormData(form, submitter));
}

/** An edit to a query invalidates its result, and with it the buttons that would act on that. */
function handleInput({ target }) {
  const result = getElement(target.form?.dataset.inPlace ?? "");
  if (!result || result.contains(target)) return;
  editCount += 1;
  result.replaceChildren();
  const isTooLarge = target.files?.[0]?.size > Number(target.dataset.maxBytes);
  target.setCustomValidity(isTooLarge ? "This file is too large. Split it into several." : "");
}

/** The second click of a double click can land on a button of the next page. */
function ignoreRepeatedClick(event) {
  if (event.detail > 1 && event.target.closest("button[data-action], [data-action] button")) {
    event.preventDefault();
  }
}

export function handleForms() {
  document.addEventListener("click", ignoreRepeatedClick);
  document.addEventListener("submit", handleSubmit);
  document.addEventListener("input", handleInput);
}
