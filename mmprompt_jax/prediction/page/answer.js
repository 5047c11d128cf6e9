// Shows the server's answer for a row: the prediction, how sure it is, why, and what to collect.

import { find, make } from "./elements.js";
import { amount, listed, percentage } from "./words.js";

const SHOWN_CLASSES = 8;

/** Fills in the answer to a request of one row. */
export function showAnswer(model, request, answer) {
  const isSkipped = answer.case === "skipped";
  const view = new AnswerView(model, request, answer);
  view.showPrediction();
  for (const id of ["certainty", "why", "advice"]) {
    find(id).hidden = isSkipped;
  }
  if (!isSkipped) {
    view.showCertainty();
    view.showEffects();
    view.showGains();
  }
}

/** Returns a table's row with a name, a bar from `start` to `end` on a scale of 0 to 1, and a text. */
function barRow(name, start, end, text) {
  const bar = make("div", { className: end < start ? "bar against" : "bar" });
  bar.style.left = `${100 * Math.min(start, end)}%`;
  bar.style.width = `${100 * Math.abs(end - start)}%`;
  const track = make("div", { className: "track" }, bar);
  const cells = [make("th", { scope: "row" }, name), make("td", {}, track), make("td", {}, text)];
  return make("tr", {}, ...cells);
}

/** Writes each part of one answer into the page. */
class AnswerView {
  constructor(model, request, answer) {
    this.model = model;
    this.request = request;
    this.answer = answer;
    this.isRegression = model.task === "regression";
    this.unit = this.isRegression ? "" : ", in percentage points";
    const names = model.inputs.map(({ name }) => name);
    this.absent = names.filter((name) => Object.hasOwn(answer.gains, name));
    this.present = names.filter((name) => !this.absent.includes(name));
  }

  /** Shows the prediction with the inputs that it rests on, the notes, and the probabilities. */
  showPrediction() {
    const { answer, model } = this;
    const notes = answer.notes ? answer.notes.split("; ") : [];
    if (model.untrained_cases.includes(answer.case)) {
      notes.push("training never saw a row with just these inputs, so expect a poor prediction");
    }
    const without = this.absent.length ? `, without ${listed(this.absent, "disjunction")}` : "";
    find("prediction").textContent = this.predictionInWords();
    find("case").textContent =
      answer.case === "skipped" ? "" : `From ${listed(this.present)}${without}.`;
    find("notes").replaceChildren(...notes.map((note) => make("li", {}, note)));

    const ranked = Object.entries(answer.probabilities).sort(
      (first, second) => second[1] - first[1],
    );
    const rows = ranked.slice(0, SHOWN_CLASSES).map(([name, probability]) => {
      return barRow(this.withCandidate(name), 0, probability, percentage(probability));
    });
    find("classes").replaceChildren(...rows);
    const isCut = ranked.length > SHOWN_CLASSES;
    const cutNote = `These are the likeliest ${SHOWN_CLASSES} of ${ranked.length} classes.`;
    find("other-classes").textContent = isCut ? cutNote : "";
  }

  /** Shows the set of classes, or the interval, that holds the truth as often as was asked. */
  showCertainty() {
    const { answer } = this;
    const { coverage } = this.request;
    find("coverage-field").hidden = !coverage;
    find("set").replaceChildren(
      ...(answer.set ?? []).map((label) => make("li", {}, this.className(label))),
    );
    if (!coverage) {
      find("range").textContent = "";
      find("promise").textContent = "This model was not checked on enough rows to say.";
      return;
    }
    find("range").textContent = this.rangeInWords();
    find("promise").textContent =
      `Such ${this.isRegression ? "a range" : "a set"} holds the truth for at least ` +
      `${100 * coverage}% of the rows with just these inputs, as long as new rows are like ` +
      "those that the model was checked on.";
  }

  /** Shows how far each input moves the prediction from what it would be with no input. */
  showEffects() {
    const { effects, explained, prior } = this.answer;
    const end = this.present.reduce((sum, name) => sum + effects[name], prior);
    const subject = this.isRegression
      ? "the estimate"
      : `the chance of “${this.className(explained)}”`;
    const inWords = (value) =>
      this.isRegression ? amount(value, this.model.spread) : percentage(value);
    find("explained").textContent =
      `With no input, ${subject} would be ${inWords(prior)}. ` +
      `The inputs move it to ${inWords(end)}. Each adds${this.unit}:`;

    // Bars start in the middle, so that an input which speaks against the answer points left.
    const size = (name) => Math.abs(effects[name]);
    const largest = Math.max(this.smallChange(), ...this.present.map(size));
    const ranked = this.present.toSorted((first, second) => size(second) - size(first));
    const rows = ranked.map((name) => {
      const text = this.changeInWords(effects[name], "exceptZero");
      return barRow(name, 0.5, 0.5 + effects[name] / largest / 2, text);
    });
    find("effects").replaceChildren(...rows);

    const caveats = [];
    if (this.model.untrained_cases.length && this.present.length > 1) {
      caveats.push("Training never saw some combinations of inputs, so these effects are rough.");
    }
    if (!this.model.knows_prior) {
      caveats.push(
        "This model did not record its answer for no input, so a neutral one stands in.",
      );
    }
    find("effect-caveats").textContent = caveats.join(" ");
  }

  /** Shows what each absent input would be expected to gain. */
  showGains() {
    const { gains } = this.answer;
    const known = this.absent.filter((name) => gains[name] !== null);
    const ranked = known.toSorted((first, second) => gains[second] - gains[first]);
    const largest = Math.max(this.smallChange(), ...known.map((name) => gains[name]));
    const rows = ranked.map((name) => {
      return barRow(name, 0, gains[name] / largest, this.changeInWords(gains[name]));
    });
    find("collect").textContent = this.adviceInWords();
    find("gains").replaceChildren(...rows);
    find("gain-unit").textContent = rows.length
      ? `This is ${this.model.gain_meaning}${this.unit}.`
      : "";
  }

  /** Returns the predicted class, classes or value. */
  predictionInWords() {
    const { prediction } = this.answer;
    if (prediction === null) return "No prediction";
    if (this.isRegression) return amount(prediction, this.model.spread);
    if (!Array.isArray(prediction)) return this.className(prediction);
    return prediction.map((label) => this.className(label)).join(", ") || "None of the classes";
  }

  /** Returns the words that stand for an interval, or lead up to a set. */
  rangeInWords() {
    const { low, high, set } = this.answer;
    if (this.isRegression) {
      const { spread } = this.model;
      return `The range is ${amount(low, spread)} to ${amount(high, spread)}.`;
    }
    if (this.model.task === "multi_label") return "These classes may apply:";
    return set.length === 1 ? "One answer is left:" : `${set.length} answers cannot be ruled out:`;
  }

  /** Returns the sentence that says which absent input to collect, or why none is named. */
  adviceInWords() {
    const { collect, gains } = this.answer;
    if (!this.absent.length) return "Nothing: no input is missing.";
    if (collect === null) return "The model has no estimate of what the missing inputs would add.";
    if (this.changeInWords(gains[collect]) === this.changeInWords(0)) {
      return `Adding ${listed(this.absent, "disjunction")} is not expected to help.`;
    }
    return `Adding ${collect} is expected to help${this.absent.length > 1 ? " most" : ""}.`;
  }

  /** Returns a change in a regression's unit, or else in percentage points. */
  changeInWords(change, signDisplay) {
    if (this.isRegression) return amount(change, this.model.spread, signDisplay);
    const digits = { minimumFractionDigits: 1, maximumFractionDigits: 1 };
    return (100 * change).toLocaleString("en-GB", { ...digits, signDisplay });
  }

  /** Returns the least change that may fill a bar, so that a negligible one does not look large. */
  smallChange() {
    return this.isRegression ? this.model.spread / 4 : 0.25;
  }

  /** Returns the name of the class of a label, which may be a number or a flag. */
  className(label) {
    return this.withCandidate(this.model.classes.find((entry) => entry.label === label).name);
  }

  /** Returns a class's name, and for a multiple-choice question also the candidate that it means. */
  withCandidate(name) {
    return this.model.task === "multiple_choice" ? `${name}: ${this.request.rows[0][name]}` : name;
  }
}
