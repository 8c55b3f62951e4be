function add(parent, tag, className, text) {
  const element = parent.appendChild(document.createElement(tag));
  element.className = className;
  if (text !== undefined) element.textContent = text;
  return element;
}

function addLine(card, line) {
  const row = add(card, "span", line.right === false ? "line wrong" : "line");
  row.title = [line.source, line.text].filter(Boolean).join(": ");
  if (line.colour) row.style.setProperty("--colour", line.colour);
  if (line.fill !== undefined) row.style.setProperty("--fill", `${100 * line.fill}%`);
  if (line.right !== undefined) add(row, "span", "mark", line.right ? "✓" : "✕");
  if (line.source) add(row, "span", "source", line.source);
  add(row, "span", "text", line.text);
  add(row, "span", "value", line.value);
}

export default function ({ data, parentElement, setTriggerValue }) {
  parentElement.querySelector(".cards")?.remove();
  const grid = add(parentElement, "div", "cards");
  grid.style.gridTemplateColumns = data.layout;
  for (const item of data.cards) {
    const card = add(grid, data.clickable ? "button" : "div", "card");
    if (item.id !== undefined) card.dataset.id = item.id;
    if (data.clickable) card.onclick = () => setTriggerValue("clicked", item.id);
    if (item.picture) Object.assign(add(card, "img", "picture"), { src: item.picture, alt: item.title ?? "" });
    else if (item.picture === null) add(card, "span", "picture absent", item.id);
    if (item.title !== undefined) add(card, "span", "title", item.title).title = item.title;
    for (const line of item.lines ?? []) addLine(card, line);
  }
}
