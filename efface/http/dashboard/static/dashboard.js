// The server renders everything. These scripts poll for updates, and post some forms with fetch.

import { handleForms } from "./forms.js";
import { getElement, watchSession } from "./pages.js";
import { startPolling } from "./polling.js";

/** A link's code is in the fragment, which no server sees and which must not stay in the history. */
function signInFromLink(form) {
  const code = location.hash.slice(1);
  if (!code) return;
  history.replaceState(null, "", location.pathname + location.search);
  form.elements.secret.value = code;
  if ("automatic" in form.dataset) form.submit();
}

watchSession();
handleForms();
if (getElement("live")) startPolling(getElement("live"));
if (getElement("sign-in")) {
  signInFromLink(getElement("sign-in"));
  addEventListener("hashchange", () => signInFromLink(getElement("sign-in")));
}
