// Requests to the server, with the key if one was typed in.
const TIMEOUT_MS = 4000;

export class KeyError extends Error {}

export const useKey = (key) => sessionStorage.setItem("key", key);

export async function send(path, settings) {
  const key = sessionStorage.getItem("key"), headers = key ? { Authorization: `Bearer ${key}` } : {};
  // The page's own address may hold a password, which a request's must not.
  const response = await fetch(location.origin + path, { headers, ...settings });
  if (response.status === 401) throw new KeyError(key ? "The server does not accept that key." : "The server wants its API key.");
  if (response.ok) return response;
  const answer = await response.json().catch(() => ({}));
  throw new Error(answer.error ?? `status ${response.status}`);
}

export const get = async (path) => (await send(path, { signal: AbortSignal.timeout(TIMEOUT_MS) })).json();
