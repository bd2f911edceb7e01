// The desk's own addresses. All that a page shows is in its address, so Back, reload and a shared link work.

import { queryString } from "./api.js";

export const link = (page, query = {}) => `#/${page}?${queryString(query)}`.replace(/\?$/, "");

export const taskLink = (id, more = {}) => link("task", { id, ...more });

/** Note a change that the page has made by itself, without drawing it anew. */
export const replaceAddress = (address) => history.replaceState(history.state, "", address);

export const stepIn = (query, name) => (/^\d+$/.test(query.get(name)) ? Number(query.get(name)) : null);
