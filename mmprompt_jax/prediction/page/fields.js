// The two kinds of field in the form. Each holds the cell of one column.

import { Problem, largestFile } from "./client.js";
import { make, notify } from "./elements.js";
import { kindInWords, megabytes } from "./words.js";

const PREVIEW_TAGS = { image: "img", audio: "audio", video: "video" };

/** Returns "image", "audio" or "video" for a file of such a type, and otherwise undefined. */
export function mediaKind(file) {
  return Object.keys(PREVIEW_TAGS).find((kind) => file.type.startsWith(`${kind}/`));
}

/** Returns whether a file can be sent, and otherwise tells the user why not. */
function checkSize(file, model) {
  const limit = largestFile(model);
  if (file.size > limit) {
    const size = megabytes(file.size, Math.ceil);
    notify(
      `${file.name} has ${size}. This server takes files of up to ${megabytes(limit, Math.floor)}.`,
    );
  } else if (file.size === 0) {
    notify(`${file.name} is empty.`);
  }
  return file.size > 0 && file.size <= limit;
}

/** Holds what is typed for a column: a text, a table's cell or a list of numbers. */
export class TypedField {
  constructor(model, column, kind, caption, onChange) {
    this.model = model;
    this.column = column;
    this.kind = kind;
    this.onChange = onChange;
    const properties = { name: column.name, placeholder: column.holds, oninput: onChange };
    const isOneLine = kind === "table" || kind === "candidate";
    this.box = isOneLine ? make("input", properties) : make("textarea", { ...properties, rows: 3 });
    this.box.ariaLabel = column.name;
    this.element = make("label", {}, caption, this.box);
  }

  get isEmpty() {
    return !this.box.value.trim();
  }

  /** Returns the cell as a request has it, or throws a `Problem`. */
  cell() {
    const text = this.box.value;
    if (this.kind !== "features") return text;
    try {
      return JSON.parse(text.trim().startsWith("[") ? text : `[${text}]`);
    } catch {
      throw new Problem(`Write ${this.column.name} as numbers with commas between them.`);
    }
  }

  /** Replaces the text with that of a file, if the file holds text. */
  async take(file) {
    if (!checkSize(file, this.model)) return;
    try {
      this.box.value = new TextDecoder("utf-8", { fatal: true }).decode(await file.arrayBuffer());
    } catch {
      notify(`${file.name} is not a text file in UTF-8, so ${this.column.name} is unchanged.`);
      return;
    }
    this.onChange();
  }
}

/** Holds the file that is chosen for a column, and shows it. */
export class FileField {
  constructor(model, column, kind, caption, onChange) {
    this.model = model;
    this.column = column;
    this.kind = kind;
    this.onChange = onChange;

    // The browser's own control cannot be emptied by hand, and empties itself on "Cancel".
    const chooser = make("input", { type: "file", hidden: true });
    chooser.onchange = () => {
      this.take(chooser.files[0]);
      chooser.value = ""; // Otherwise the same file could not be chosen again.
    };
    this.chooseButton = make("button", { onclick: () => chooser.click() }, "Choose a file");
    this.chooseButton.ariaLabel = `Choose a file for ${column.name}`;
    this.removeButton = make("button", { className: "remove" }, "Remove");
    this.removeButton.ariaLabel = `Remove the file from ${column.name}`;
    this.removeButton.onclick = () => {
      this.show(null, "");
      this.chooseButton.focus();
      onChange();
    };
    this.fileName = make("p", { className: "aside" });
    this.preview = make("div", { className: "preview" });
    const parts = [chooser, this.chooseButton, this.removeButton, this.fileName, this.preview];
    this.element = make("div", { className: "drop" }, make("p", {}, caption), ...parts);
    this.show(null, "");
  }

  get isEmpty() {
    return !this.dataUrl;
  }

  /** Returns the cell as a request has it. */
  cell() {
    return this.dataUrl;
  }

  /** Reads a file, and then holds it in place of any other. */
  take(file) {
    if (!checkSize(file, this.model)) return;
    this.reader?.abort();
    this.reader = new FileReader();
    this.reader.onerror = () => notify(`${file.name} cannot be read. Is it a folder?`);
    this.reader.onload = () => {
      this.show(file, this.reader.result);
      this.onChange();
    };
    this.reader.readAsDataURL(file);
  }

  /** Holds and shows a file with its content, or with null, how to give one. */
  show(file, dataUrl) {
    this.dataUrl = dataUrl;
    this.removeButton.hidden = !file;
    const limit = megabytes(largestFile(this.model), Math.floor);
    const invitation = `Or drop ${kindInWords(this.kind)} here, of up to ${limit}.`;
    this.fileName.textContent = file ? file.name : invitation;
    this.preview.replaceChildren();
    const tag = file && PREVIEW_TAGS[mediaKind(file)];
    if (tag) {
      const player = make(tag, { src: dataUrl, controls: true, alt: "", draggable: false });
      player.onerror = () => player.remove(); // The server reads more formats than a browser does.
      this.preview.append(player);
    }
  }
}
