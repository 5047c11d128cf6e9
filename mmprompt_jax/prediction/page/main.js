// Starts the page, and keeps the answer in step with the form.

import { showAnswer } from "./answer.js";
import { Problem, fetchAnswer, fetchModel } from "./client.js";
import { acceptDrops } from "./drops.js";
import { find, make, notify } from "./elements.js";
import { Form } from "./form.js";
import { purpose } from "./words.js";

const TYPING_PAUSE_MS = 150; // A request carries all the files, so none is sent for each key.
const RETRY_MS = 1000;
const USUAL_COVERAGE = 0.9;

let model;
let form;
let timer;
let latestRequest = new AbortController();

/** Fetches the model's description, and builds the page for it. */
async function start() {
  showState({ status: "Loading…" });
  try {
    model = await fetchModel();
  } catch (error) {
    showProblem(error, start);
    return;
  }
  find("purpose").textContent = purpose(model);
  for (const coverage of model.coverages) {
    const selected = coverage <= USUAL_COVERAGE; // They rise, and the last one selected counts.
    find("coverage").append(make("option", { value: coverage, selected }, `${100 * coverage}%`));
  }
  find("coverage").onchange = onChange;
  form = new Form(model, onChange);
  acceptDrops(form);
  update();
}

/** Marks the answer as old, gives up any that is awaited, and soon asks for a new one. */
function onChange() {
  notify("");
  latestRequest.abort();
  clearTimeout(timer);
  showWaiting();
  timer = setTimeout(update, TYPING_PAUSE_MS);
}

/** Asks about the row in the form, and shows the result unless the form has changed meanwhile. */
async function update() {
  latestRequest = new AbortController();
  const { signal } = latestRequest;
  try {
    const { lacking, ...request } = form.request();
    if (lacking) {
      showState({ status: lacking });
      return;
    }
    request.explain = true;
    request.coverage = Number(find("coverage").value) || null;
    const answer = await fetchAnswer(model, request, signal);
    if (signal.aborted) return;
    showAnswer(model, request, answer);
    showState({ answer: "current" });
  } catch (error) {
    if (!signal.aborted) showProblem(error, onChange);
  }
}

/** Says that an answer is awaited, and why if there is a cause. The one on screen stays, as old. */
function showWaiting(cause = "") {
  const hasAnswer = !find("answer").hidden;
  const waiting = hasAnswer ? "Updating… The answer below is the old one." : "Working…";
  showState({ status: `${cause} ${waiting}`.trim(), answer: hasAnswer ? "old" : "none" });
}

/** Shows why there is no answer, and lets the user call `retry` if that could help. */
function showProblem(error, retry) {
  if (!(error instanceof Problem)) {
    showState({ problem: `This page has failed: ${error.message}` });
    throw error;
  }
  if (form && error.retry === "automatically") {
    showWaiting(error.message);
    timer = setTimeout(update, RETRY_MS);
  } else {
    showState({ problem: error.message, retry: error.retry === "never" ? null : retry });
  }
}

/** Sets all that surrounds the answer, and whether that is "current", "old" or "none". */
function showState({ status = "", problem = "", retry = null, answer = "none" }) {
  find("status").textContent = status;
  find("problem").textContent = problem;
  find("retry").hidden = !retry;
  find("retry").onclick = retry;
  find("answer").hidden = answer === "none";
  find("answer").setAttribute("aria-busy", answer === "old");
}

find("notice").querySelector("button").onclick = () => notify("");
start();
