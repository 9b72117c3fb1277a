// Calls to the router, with the key that this tab was given.

const KEY_ITEM = "warmroute-api-key";
const PATIENCE_MS = 10000;

export const currentKey = () => sessionStorage.getItem(KEY_ITEM);
export const forgetKey = () => sessionStorage.removeItem(KEY_ITEM);

// A header cannot hold other characters, and neither can a key.
export const keepKey = (key) => sessionStorage.setItem(KEY_ITEM, key.trim().replace(/[^!-~]/g, "?"));

// Throws an error whose message is a sentence for people, with the answer's `status` if there was one.
export async function ask(path, fields) {
  const key = currentKey();
  const signal = AbortSignal.timeout(PATIENCE_MS);
  let response, text;
  try {
    response = await fetch(path, {
      method: fields ? "POST" : "GET",
      body: fields && JSON.stringify(fields),
      headers: { "Content-Type": "application/json", ...(key && { Authorization: `Bearer ${key}` }) },
      signal,
    });
    text = await response.text();
  } catch {
    throw new Error(signal.aborted ? "The router does not answer in time." : "The router does not answer.");
  }
  const { status } = response;
  const body = parse(text);
  if (response.ok && body) return body;
  const message = body?.error?.message ?? `The router does not answer: something in front of it gave status ${status}.`;
  throw Object.assign(new Error(message), { status });
}

// Null for a text that is not JSON.
export function parse(text) {
  try {
    return JSON.parse(text);
  } catch {
    return null;
  }
}
