// The form: a box for each of the model's inputs, and the row that they make together.

import { find, make } from "./elements.js";
import { FileField, TypedField } from "./fields.js";
import { listed } from "./words.js";

const FILE_KINDS = ["image", "audio", "video"];

/** Builds the form for a model, and calls `onChange` whenever the user has changed it. */
export class Form {
  constructor(model, onChange) {
    this.model = model;
    this.onChange = onChange;
    this.fields = new Map(); // By the name of the column.
    this.hiddenInputs = new Set();
    for (const input of model.inputs) {
      this.addBox(this.switchFor(input.name), input);
    }
    for (const group of model.question) {
      this.addBox(group.name, group);
    }
  }

  /**
   * Returns the `rows` and `hide` of a request, or a sentence that says what is still to be given.
   * It throws a `Problem` if a field cannot be read.
   */
  request() {
    const filled = [...this.fields.values()].filter((field) => !field.isEmpty);
    const used = filled.filter((field) => this.isUsed(field));
    if (!filled.length) return { lacking: "The answer appears here once you give an input." };
    if (!used.length) return { lacking: "All that you gave is unticked. Tick an input to use it." };
    const emptyCandidates = [...this.fields.values()]
      .filter((field) => field.kind === "candidate" && field.isEmpty)
      .map((field) => field.column.name);
    if (emptyCandidates.length) {
      return { lacking: `Every candidate answer is needed. Fill in ${listed(emptyCandidates)}.` };
    }
    const row = Object.fromEntries(used.map((field) => [field.column.name, field.cell()]));
    return { rows: [row], hide: [...this.hiddenInputs] };
  }

  /** Returns false for a field if all the inputs that read it are unticked. */
  isUsed(field) {
    const readers = this.model.inputs.filter(({ columns }) => {
      return columns.some(({ name }) => name === field.column.name);
    });
    return !readers.length || readers.some(({ name }) => !this.hiddenInputs.has(name));
  }

  /** Returns the fields that inputs of this kind read. */
  fieldsOfKind(kind) {
    const inputs = this.model.inputs.filter((input) => input.kind === kind);
    const columns = inputs.flatMap((input) => input.columns);
    return [...new Set(columns.map(({ name }) => this.fields.get(name)))];
  }

  /** Returns an input's name with a tick box that hides it from the model. */
  switchFor(name) {
    const tickBox = make("input", { type: "checkbox", name, checked: true });
    tickBox.onchange = () => {
      if (tickBox.checked) this.hiddenInputs.delete(name);
      else this.hiddenInputs.add(name);
      for (const field of this.fields.values()) {
        field.element.classList.toggle("unused", !this.isUsed(field));
      }
      this.onChange();
    };
    return make("label", {}, tickBox, ` ${name}`);
  }

  /** Adds a box with a field for each of the columns that has none yet. */
  addBox(legend, { name, kind, columns }) {
    const Field = FILE_KINDS.includes(kind) ? FileField : TypedField;
    const fields = make("div", { className: `fields ${kind}` });
    const sharedColumns = []; // Two inputs may read one column, as a video and its sound do.
    for (const column of columns) {
      if (this.fields.has(column.name)) {
        sharedColumns.push(column.name);
        continue;
      }
      const caption = columns.length === 1 && column.name === name ? "" : column.name;
      const field = new Field(this.model, column, kind, caption, this.onChange);
      this.fields.set(column.name, field);
      fields.append(field.element);
    }
    const sharing = sharedColumns.length ? `It reads ${listed(sharedColumns)}, above.` : "";
    const parts = [make("legend", {}, legend), fields, make("p", { className: "aside" }, sharing)];
    find("inputs").append(make("fieldset", {}, ...parts));
  }
}
