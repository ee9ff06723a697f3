// Fetching pages, and reloading when another tab replaces the session.

export const getElement = (id) => document.getElementById(id);

const waitForUnload = () => new Promise(() => {});

/** Whether `session` replaced this page's, which may have had another tenant or role. */
const isOtherSession = (session) => Boolean(session) && session !== document.body.dataset.session;

/** Fetches and parses a page. On a redirect, such as when the session ends, navigates there. */
export async function fetchPage(url, { headers, ...options }) {
  const response = await fetch(url, { ...options, headers: { accept: "text/html", ...headers } });
  if (response.redirected) {
    location.assign(response.url);
    await waitForUnload();
  }
  const page = new DOMParser().parseFromString(await response.text(), "text/html");
  if (isOtherSession(page.body.dataset.session)) {
    location.reload();
    await waitForUnload();
  }
  return { ok: response.ok, status: response.status, page };
}

export function watchSession() {
  const { session } = document.body.dataset;
  if (!session) return;
  const channel = new BroadcastChannel("session");
  channel.addEventListener("message", ({ data }) => isOtherSession(data) && location.reload());
  channel.postMessage(session);
}
