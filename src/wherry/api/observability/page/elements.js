// Text from the server only ever becomes text nodes.
export const $ = (id) => document.getElementById(id);

export function make(tag, className, ...children) {
  const element = document.createElement(tag);
  element.className = className;
  element.append(...children);
  return element;
}

export function swatch(colour) {
  const element = make("i", "");
  element.style.background = colour;
  return element;
}

export const legendItem = (colour, text) => make("li", "", swatch(colour), text);
export const time = (ns) => ns >= 1e9 ? `${(ns / 1e9).toFixed(2)} s` : `${(ns / 1e6).toFixed(ns < 1e7 ? 1 : 0)} ms`;
export const size = (bytes) => bytes >= 1e9 ? `${(bytes / 1e9).toFixed(1)} GB` : bytes >= 1e6 ? `${(bytes / 1e6).toFixed(bytes < 1e7 ? 1 : 0)} MB` : `${Math.ceil(bytes / 1e3)} KB`;
export const sum = (numbers) => numbers.reduce((total, each) => total + each, 0);

export function span(seconds) {
  const [length, unit] = [[86400, "days"], [3600, "h"], [60, "min"]].find(([each]) => seconds >= 1.5 * each) ?? [1, "s"];
  return `${Math.max(0, Math.round(seconds / length))} ${unit}`;
}
