// Figures carry no theme, so it comes from the page around them.
function themed(chart, layout) {
  const page = getComputedStyle(chart), clear = "rgba(0,0,0,0)";
  const font = { color: page.color, family: page.fontFamily, size: 13 };
  const faded = { color: page.color.replace("rgb(", "rgba(").replace(")", ", 0.7)") };
  const axis = {
    gridcolor: "#8790a533", zerolinecolor: "#8790a566", tickfont: faded, ticks: "", ticklabelstandoff: 4,
    title: { font: { ...faded, size: 14 }, standoff: 12 },
  };
  const template = {
    font, paper_bgcolor: clear, plot_bgcolor: clear,
    xaxis: { ...axis, showgrid: false, zeroline: false }, yaxis: axis,
    hoverlabel: { bgcolor: "#2C3242", bordercolor: "#2C3242", font: { ...font, color: "#fff" } },
    modebar: { bgcolor: clear, color: "#8790a5", activecolor: page.color },
  };
  return { ...layout, template: { layout: template } };
}

function onMarkClick(chart, act) {
  chart.on("plotly_click", ({ points }) => {
    const mark = points.find((point) => point.customdata);
    if (mark) act(mark.customdata);
  });
}

let plotly;

export default function ({ data, parentElement, setTriggerValue }) {
  plotly ??= new Promise((onload, onerror) =>
    document.head.append(Object.assign(document.createElement("script"), { src: data.script, onload, onerror })));
  const chart = parentElement.querySelector(".chart");
  const draw = async () => {
    await plotly;
    const height = document.fullscreenElement === chart ? chart.clientHeight : data.height, width = chart.clientWidth;
    const view = [data.figure, width, height, getComputedStyle(chart).color].join();
    if (!width || chart.view === view) return;
    const first = !chart.view, figure = JSON.parse(data.figure);
    chart.view = view;
    const click = () => (document.fullscreenElement ? document.exitFullscreen() : chart.requestFullscreen());
    Plotly.react(chart, figure.data, { ...themed(chart, figure.layout), width, height }, {
      displaylogo: false,
      modeBarButtons: [["toImage", { name: "Full screen", icon: Plotly.Icons.autoscale, click }]],
      toImageButtonOptions: { format: "svg", filename: data.name },
    });
    if (!first) return;
    if (data.clickable) onMarkClick(chart, (value) => setTriggerValue("clicked", value));
    chart.on("plotly_selected", (event) => event?.lassoPoints && setTriggerValue("looped", event.lassoPoints));
  };
  chart.resizing?.disconnect();
  const observer = (chart.resizing = new ResizeObserver(draw)); // which also draws it now
  observer.observe(chart);
  return () => observer.disconnect(); // only its own: Streamlit may clean up an old call after a newer one began
}
