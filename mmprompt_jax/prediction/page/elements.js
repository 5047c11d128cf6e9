// Finds and makes the page's elements. Names and texts only ever enter it as text nodes.

/** Returns the element that has this id. */
export function find(id) {
  return document.getElementById(id);
}

/** Returns a new element with these properties. A child that is a string becomes a text node. */
export function make(tag, properties, ...children) {
  const element = Object.assign(document.createElement(tag), properties);
  element.append(...children);
  return element;
}

/** Shows why something that the user did has changed nothing. An empty text hides the notice. */
export function notify(text) {
  find("notice").hidden = !text;
  find("notice").querySelector("p").textContent = text;
}
