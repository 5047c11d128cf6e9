// Takes what is dropped on the page to the field that can hold it. Nothing else is changed.

import { notify } from "./elements.js";
import { FileField, mediaKind } from "./fields.js";
import { kindInWords } from "./words.js";

/** Handles all drops on the page, for this form. */
export function acceptDrops(form) {
  const fields = [...form.fields.values()];
  // The browser itself puts dragged words into a text box. Anything else would replace the page.
  const isForBrowser = ({ target, dataTransfer }) => {
    const isOnTextBox = fields.some((field) => field.box === target);
    return isOnTextBox && !dataTransfer.types.includes("Files");
  };
  document.ondragover = (event) => {
    if (!isForBrowser(event)) event.preventDefault();
  };
  document.ondrop = (event) => {
    if (isForBrowser(event)) return;
    event.preventDefault();
    const { files } = event.dataTransfer;
    const fieldBelow = fields.find((field) => field.element.contains(event.target));
    if (files.length === 1) deliver(files[0], fieldBelow, form);
    else if (files.length) notify("Drop one file at a time.");
    else notify("That is a link or a text, not a file. Save the file first, and then drop it.");
  };
}

/** Gives a file to the field that it was dropped on, or else to the only one of its kind. */
function deliver(file, fieldBelow, form) {
  const kind = mediaKind(file);
  if (fieldBelow instanceof FileField || (fieldBelow && !kind)) {
    fieldBelow.take(file);
    return;
  }
  const suitable = form.fieldsOfKind(kind);
  if (suitable.length === 1) {
    suitable[0].take(file);
  } else if (kind && !suitable.length) {
    notify(`${file.name} is ${kindInWords(kind)}, and this model has no input for one.`);
  } else {
    notify(`Drop ${file.name} on the input that it is for.`);
  }
}
