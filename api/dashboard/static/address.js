// The address is `#page/id?filters`. It holds all that is needed to show a view again, so it can be bookmarked.

import { queryString } from "./session.js";

export function addressOf(page, id = null, filters = {}) {
  return `#${page}${id ? `/${encodeURIComponent(id)}` : ""}${queryString(filters)}`;
}

export function currentAddress() {
  const [, page, id, query] = location.hash.match(/^#(\w+)(?:\/([^?]*))?(?:\?(.*))?$/) ?? [];
  return { page, id: id && decoded(id), filters: Object.fromEntries(new URLSearchParams(query)) };
}

function decoded(text) {
  try {
    return decodeURIComponent(text);
  } catch {
    return text;
  }
}

export function clearAddress() {
  history.replaceState(null, "", location.pathname + location.search);
}

// Mark the current history entry as this session's. A page cannot delete history entries, so one that an earlier
// session marked is blanked when Back returns to it: its ids and search terms are another tenant's.
export function claimAddress(session) {
  if (history.state && history.state.session !== session.id) clearAddress();
  if (!history.state && session.viewer.tenant) history.replaceState({ session: session.id }, "");
}
