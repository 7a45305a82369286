// Calls to the server. Each one ends within a time limit, and none throws.

// Gives the JSON body or `{picture}`. A failure of any kind is the body's `error`.
export async function ask(path, { token, body, seconds }) {
  const headers = token ? { Authorization: `Bearer ${token}` } : {};
  const limit = new AbortController();
  const timer = setTimeout(() => limit.abort(), 1000 * seconds);
  try {
    const method = body ? "POST" : "GET";
    const reply = await fetch(path, { method, body, headers, signal: limit.signal });
    if (reply.headers.get("Content-Type") === "image/jpeg") return { picture: await reply.blob() };
    return parse(await reply.text(), reply.status);
  } catch {
    const late = limit.signal.aborted;
    const message = late ? `the server did not answer in ${seconds} s` : "cannot reach the server";
    return { error: { message, retryable: true, late } };
  } finally {
    clearTimeout(timer);
  }
}

// A proxy answers with its own HTML when the server behind it is down.
function parse(text, status) {
  try {
    return JSON.parse(text);
  } catch {
    const message = `the answer had status ${status} and no JSON`;
    return { error: { message, retryable: status > 500 } };
  }
}
