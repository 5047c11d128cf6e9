// Puts the model, its numbers and the server's refusals into words.

const LISTED_CLASSES = 6;
const KINDS = {
  text: "a text",
  image: "an image",
  audio: "a sound",
  video: "a video",
  table: "a row of a table",
  features: "a list of numbers",
};

/** Returns "a, b and c" for three texts, or with `type` "disjunction", "a, b or c". */
export function listed(texts, type = "conjunction") {
  return new Intl.ListFormat("en-GB", { type }).format(texts);
}

/** Returns what an input of this kind holds, as in "an image". */
export function kindInWords(kind) {
  return KINDS[kind];
}

/** Returns a probability as a percentage with one decimal. */
export function percentage(probability) {
  return `${(100 * probability).toFixed(1)}%`;
}

/** Returns a regression's value, to the decimals that matter among labels of this spread. */
export function amount(value, spread, signDisplay = "negative") {
  const decimals = Math.min(Math.max(2 - Math.floor(Math.log10(spread)), 0), 20);
  const digits = { minimumFractionDigits: decimals, maximumFractionDigits: decimals };
  return value.toLocaleString("en-GB", { ...digits, signDisplay });
}

/** Returns a number of bytes in megabytes, with its last digit rounded by the given function. */
export function megabytes(bytes, round) {
  const decimals = bytes < 1e6 ? 3 : 1;
  return `${round(bytes / 10 ** (6 - decimals)) / 10 ** decimals} MB`;
}

/** Returns the sentences that say what the model predicts, and from what. */
export function purpose(model) {
  const inputs = model.inputs.map(({ name, kind }) => {
    return name === kind ? kindInWords(kind) : `${name} (${kindInWords(kind)})`;
  });
  const sentence = `This model reads ${listed(inputs)}, and ${taskInWords(model)}.`;
  if (inputs.length === 1) return sentence;
  return `${sentence} Any input may be missing: leave it empty, or untick it.`;
}

/** Returns the clause that says what the model predicts. */
function taskInWords({ task, target, classes }) {
  const names = classes.map(({ name }) => name);
  const isNamed = target !== "label";
  if (task === "regression") return isNamed ? `estimates ${target}` : "estimates a number";
  if (task === "multiple_choice") return `chooses among ${names.length} candidate answers`;
  const count = `${names.length.toLocaleString("en-GB")} classes`;
  const isShort = names.length <= LISTED_CLASSES;
  if (task === "multi_label") return `says which of ${isShort ? listed(names) : count} apply`;
  const choice = isShort ? listed(names, "disjunction") : `one of ${count}`;
  return `predicts ${isNamed ? target : "the class"}: ${choice}`;
}

/** Returns the cause of a refusal as a sentence for a person who sees one row and no JSON. */
export function refusalInWords({ detail, row }) {
  const cause = detail.replace(`Row ${row}: `, "").replace(/^its /, "the ");
  return cause[0].toUpperCase() + cause.slice(1);
}
