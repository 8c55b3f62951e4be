// The whole view lives in the address's fragment, so every selection has a link.
const PAGE_SIZE = 30;
const [nav, main, dialog] = ["nav", "main", "dialog"].map((tag) => document.querySelector(tag));
let drawnPage, redraw;

const state = () => Object.fromEntries(new URLSearchParams(location.hash.slice(1)));
const datasetNumber = () => Math.max(0, DATASETS.findIndex(({ name }) => name === state().dataset));
const dataset = () => DATASETS[datasetNumber()];
const link = (view) => "#" + new URLSearchParams(Object.entries({ dataset: dataset().name, ...view }).filter(([, v]) => v !== ""));
const change = (values) => (location.hash = link({ ...state(), from: "", ...values }));

function button(parent, text, onclick, disabled = false) {
  return Object.assign(add(parent, "button", "", text), { onclick, disabled });
}

function copyLink(parent) {
  button(parent, "Copy link", async ({ target }) => {
    if (!navigator.clipboard) return prompt("The link to this view", location.href);
    await navigator.clipboard.writeText(location.href);
    target.textContent = "Copied";
    setTimeout(() => (target.textContent = "Copy link"), 1500);
  });
}

function choice(parent, title, key, options, onchange = (value) => change({ [key]: value })) {
  const select = add(add(parent, "label", "", title), "select", state()[key] ? "set" : "");
  select.ariaLabel = title;
  for (const [value, text] of options) select.add(new Option(text, value, false, String(value) === state()[key]));
  select.onchange = () => onchange(select.value);
}

function selectedPositions() {
  const view = state(), { labels, members, columns } = dataset(), tests = [];
  for (const [name, { guesses, bins }] of Object.entries(members)) {
    const verdict = view[`is.${name}`];
    if (verdict) tests.push((at) => (guesses[at] === labels[at]) === (verdict === "Right"));
    if (view.of === name && view.bin) tests.push((at) => bins[at] === +view.bin);
  }
  for (const [name, cells] of Object.entries(columns)) {
    if (view[`where.${name}`]) tests.push((at) => cells[at] === view[`where.${name}`]);
  }
  if (view.label) tests.push((at) => labels[at] === +view.label);
  if (view.guess) tests.push((at) => shownMembers().some(([, { guesses }]) => guesses[at] === +view.guess));
  return [...labels.keys()].filter((at) => tests.every((test) => test(at)));
}

const shownMembers = (() => {
  let hash, shown;
  return () => {
    if (hash !== location.hash) shown = Object.entries(dataset().members).filter(([name, m]) => m.always || state()[`is.${name}`]);
    hash = location.hash;
    return shown;
  };
})();

function card(at, members) {
  const { classes, labels, ids } = dataset(), number = datasetNumber();
  return {
    id: ids[at],
    picture: PICTURES.absent[number].includes(at) ? null : `pictures/${number}/${at}.webp`,
    title: classes[labels[at]],
    lines: members.map(([source, { guesses, percent, colour }]) => ({
      source, colour, text: classes[guesses[at]], value: `${percent[at]}%`, fill: percent[at] / 100, right: guesses[at] === labels[at],
    })),
  };
}

function drawGallery(parent) {
  parent.replaceChildren();
  const view = state(), { classes, columns } = dataset(), members = shownMembers(), any = [["", "Any"]];
  const controls = add(parent, "div", "controls");
  for (const [name] of members) choice(controls, name, `is.${name}`, [["", "Either"], ["Right", "Right"], ["Wrong", "Wrong"]]);
  choice(controls, "Label", "label", [...any, ...classes.entries()]);
  choice(controls, "Guess", "guess", [...any, ...classes.entries()]);
  for (const [name, cells] of Object.entries(columns)) {
    choice(controls, name, `where.${name}`, [...any, ...[...new Set(cells)].filter(Boolean).sort().map((cell) => [cell, cell])]);
  }
  button(controls, "Clear", () => (location.hash = link({ page: view.page ?? "" })));

  // Images on which the backbones give the most different answers come first, among those that have a picture.
  const absent = new Set(PICTURES.absent[datasetNumber()]);
  const rank = (at) => new Set(members.map(([, { guesses }]) => guesses[at])).size - (absent.has(at) ? 100 : 0);
  const positions = selectedPositions().map((at) => [at, rank(at)]).sort((a, b) => b[1] - a[1]).map(([at]) => at);
  const from = Math.max(0, +view.from || 0), bar = add(parent, "div", "controls"), finding = add(bar, "p", "finding");
  add(finding, "b", "count", `${positions.length.toLocaleString("en")} image${positions.length === 1 ? "" : "s"}`);
  if (view.of && view.bin) finding.append(` where ${view.of} is ${10 * view.bin}% to ${10 * view.bin + 10}% confident`);
  button(bar, "Previous", () => change({ from: from - PAGE_SIZE }), !from);
  button(bar, "Next", () => change({ from: from + PAGE_SIZE }), from + PAGE_SIZE >= positions.length);
  const cards = positions.slice(from, from + PAGE_SIZE).map((at) => card(at, members));
  drawCards({
    data: { cards, clickable: true, layout: "repeat(auto-fill, minmax(192px, 1fr))" },
    parentElement: add(parent, "div", ""),
    setTriggerValue: (_, image) => change({ image, from: view.from ?? "" }),
  });
  if (PICTURES.note) add(parent, "p", "aside", PICTURES.note);
}

function drawImage() {
  const at = dataset().ids.indexOf(state().image);
  if (at < 0) return dialog.close();
  dialog.replaceChildren();
  drawCards({ data: { cards: [card(at, Object.entries(dataset().members))], layout: "1fr" }, parentElement: dialog });
  const controls = add(dialog, "div", "controls");
  copyLink(controls);
  button(controls, "Close", () => dialog.close());
  if (!dialog.open) dialog.showModal();
}

function drawChart({ figure, caption, links, half, bars }) {
  const frame = add(main, "figure", half ? "half" : ""), chart = add(frame, "div", "");
  add(frame, "figcaption", "aside", caption);
  const { data, layout } = structuredClone(figure);
  Plotly.newPlot(chart, data, themed(chart, layout), { responsive: true, displayModeBar: false });
  onMarkClick(chart, (value) => links[value] && (location.hash = link(links[value])));
  if (!bars) return;
  redraw.push(() => {
    const view = state(), any = Object.keys(bars[0]).some((key) => view[key]);
    const chosen = bars.map((bar) => any && Object.entries(bar).every(([key, verdict]) => (view[key] ?? verdict) === verdict));
    Plotly.restyle(chart, { "marker.color": [chosen.map((on) => (on ? "#6366F1" : "rgba(135,144,165,0.65)"))] }, [0]);
  });
}

function drawBlock(block) {
  if (block.figure) drawChart(block);
  else if (block.finding) add(main, "p", "finding").innerHTML = block.finding; // escaped when it was exported
  else if (block.heading) add(main, "h2", "", block.heading);
  else if (block.notice) add(main, "p", block.serious ? "notice serious" : "notice", block.notice);
  else if (block.aside) add(main, "p", "aside", block.aside);
  else if (block.gallery) redraw.push(drawGallery.bind(null, add(main, "section", "gallery")));
  else {
    const table = add(add(main, "div", "table"), "table", "");
    for (const cells of [block.header, ...block.rows]) {
      const row = add(table, "tr", "");
      for (const cell of cells) add(row, cells === block.header ? "th" : "td", "", cell);
    }
  }
}

function draw() {
  const { name, about, pages } = dataset(), page = Object.hasOwn(pages, state().page) ? state().page : "Overview";
  if (drawnPage !== `${name}/${page}`) {
    [drawnPage, redraw, document.title] = [`${name}/${page}`, [], `${page} · ${name}`];
    for (const chart of main.querySelectorAll(".js-plotly-plot")) Plotly.purge(chart);
    nav.replaceChildren();
    main.replaceChildren();
    for (const title of Object.keys(pages)) {
      Object.assign(add(nav, "a", "", title), { href: link({ page: title }), ariaCurrent: title === page ? "page" : null });
    }
    const names = DATASETS.map((each) => [each.name, each.name]);
    choice(add(nav, "div", "controls"), "Dataset", "dataset", names, (dataset) => (location.hash = link({ dataset, page })));
    add(nav, "p", "aside", about);
    copyLink(nav);
    add(main, "h1", "", page);
    pages[page].forEach(drawBlock);
    scrollTo(0, 0);
  }
  for (const part of redraw) part();
  drawImage();
}

dialog.onclose = () => state().image && change({ image: "", from: state().from ?? "" });
dialog.onclick = ({ target }) => target === dialog && dialog.close();
onhashchange = draw;
draw();
