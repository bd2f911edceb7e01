// Who is signed in. A tab keeps the pass that it loaded with, so the name it shows is the name it records.

const KEY = "outlast-key";

export const pass = localStorage.getItem(KEY);

// Drafts are in the tab's storage. They are for the session that wrote them, and go with it.
if (sessionStorage.getItem(KEY) !== pass) sessionStorage.clear();
sessionStorage.setItem(KEY, pass);

/** The answer of `/api/about`, once the desk has started. */
export const about = {};

export const mayDecide = () => about.role !== "read";

export const maySteer = () => about.role === "all";

export const goToSignIn = () => location.replace(`/sign-in${location.hash}`);

export function signOut() {
  sessionStorage.clear();
  if (localStorage.getItem(KEY) !== pass) return location.reload(); // Another tab has signed in since.
  localStorage.removeItem(KEY);
  goToSignIn();
}

addEventListener("storage", ({ key }) => {
  if (key !== KEY) return;
  sessionStorage.clear();
  location.reload();
});
