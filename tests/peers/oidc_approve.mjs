// Submits the browser forms that approve a device login: oidc_approve.mjs ISSUER USER_CODE USER
const [issuer, userCode, user] = process.argv.slice(2);
if (!user) throw new Error("usage: oidc_approve.mjs ISSUER USER_CODE USER");
const cookies = new Map();

/** Fetches `url`, and posts `form` if given. It follows redirects itself, because `fetch` stores no cookies. */
async function fetchPage(url, form) {
  if (url.origin !== new URL(issuer).origin) throw new Error(`${url} is outside the issuer origin`);
  const response = await fetch(url, {
    method: form ? "POST" : "GET",
    body: form,
    headers: { cookie: [...cookies.values()].join("; ") },
    redirect: "manual",
  });
  for (const cookie of response.headers.getSetCookie()) cookies.set(cookie.split("=")[0], cookie.split(";")[0]);
  const location = response.headers.get("location");
  return location ? fetchPage(new URL(location, url)) : { url, html: await response.text() };
}

/** Submits the page's form with its hidden fields and `fields`. */
function submitForm({ url, html }, fields = {}) {
  const action = html.match(/<form[^>]* action="([^"]+)"/);
  if (!action) throw new Error(`no form at ${url}`);
  const hidden = [...html.matchAll(/<input type="hidden" name="([^"]+)" value="([^"]*)"/g)].map((m) => m.slice(1));
  return fetchPage(new URL(action[1], url), new URLSearchParams({ ...Object.fromEntries(hidden), ...fields }));
}

const codeEntry = await fetchPage(new URL("/device", issuer));
const confirmation = await submitForm(codeEntry, { user_code: userCode });
if (!confirmation.html.includes('name="confirm"')) throw new Error("the provider did not accept the user code");
const login = await submitForm(confirmation);
const consent = await submitForm(login, { login: user, password: "any" });
const last = await submitForm(consent);
if (!last.html.includes("Sign-in Success")) throw new Error(`the login ended at ${last.url} without success`);
console.log("approved");
