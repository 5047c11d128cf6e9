// Talks to the server, and turns each way in which that can fail into a `Problem`.

import { megabytes, refusalInWords } from "./words.js";

// What a request holds besides a file: its JSON, and a few short texts.
const ROOM_BESIDE_FILES = 1000;

/** Says, for a person, why there is no answer. */
export class Problem extends Error {
  /** `retry` is "never" if only other inputs can help, "on request" or "automatically". */
  constructor(message, retry = "never") {
    super(message);
    this.retry = retry;
  }
}

/** Returns the server's description of its model. */
export async function fetchModel() {
  const schema = await fetchJson("openapi.json");
  return schema.paths["/predict"].post["x-model"];
}

/** Returns the size of the largest file that fits a request. Base64 makes a file a third larger. */
export function largestFile(model) {
  return Math.floor(((model.max_body_bytes - ROOM_BESIDE_FILES) * 3) / 4);
}

/** Returns the answer for a request of one row, unless `signal` aborts it. */
export async function fetchAnswer(model, request, signal) {
  const body = new Blob([JSON.stringify(request)], { type: "application/json" });
  // The server would refuse it unread, which a browser that is still sending takes for a failure.
  if (body.size > model.max_body_bytes) {
    const limit = megabytes(largestFile(model), Math.floor);
    throw new Problem(
      `Together the inputs are too large. This server takes up to ${limit} of files at once, ` +
        "so remove one or untick it.",
    );
  }
  const reply = await fetchJson("predict", { method: "POST", body, signal });
  return reply.predictions[0];
}

/** Returns the JSON at one of the server's paths, or throws a `Problem`. */
async function fetchJson(path, options) {
  let response;
  let content;
  try {
    response = await fetch(path, options);
    content = await response.json();
  } catch {
    // A proxy in front of the server answers with a page of its own.
    const cause =
      response?.ok === false ? `answered with error ${response.status}` : "is not answering";
    throw new Problem(`The server ${cause}. Check that it is running.`, "on request");
  }
  if (response.ok) return content;
  if (response.status === 503) throw new Problem(content.detail, "automatically");
  if (response.status === 408) throw new Problem("Sending the inputs took too long.", "on request");
  throw new Problem(refusalInWords(content), response.status >= 500 ? "on request" : "never");
}
