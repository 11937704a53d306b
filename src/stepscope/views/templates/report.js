const figures = JSON.parse(document.getElementById("figures").textContent);
const systemIsDark = matchMedia("(prefers-color-scheme: dark)");

// Plotly cannot read CSS variables, so each chart takes its colours from its element.
function draw(element) {
  const { data, layout } = figures[element.dataset.figure];
  const style = getComputedStyle(element);
  const card = getComputedStyle(element.closest(".card"));
  const lines = { gridcolor: style.borderTopColor, linecolor: style.borderTopColor };
  const themed = {
    ...layout,
    paper_bgcolor: "rgba(0,0,0,0)",
    plot_bgcolor: "rgba(0,0,0,0)",
    font: { color: style.color, family: style.fontFamily, size: 12 },
    hoverlabel: { bgcolor: card.backgroundColor, bordercolor: style.borderTopColor, font: { color: card.color } },
    xaxis: { ...layout.xaxis, ...lines },
    yaxis: { ...layout.yaxis, ...lines },
  };
  return Plotly.react(element, data, themed, { responsive: true, displayModeBar: false });
}

async function drawVisible() {
  await Promise.all([...document.querySelectorAll(".chart")].filter((chart) => chart.offsetParent).map(draw));
  document.body.dataset.drawn = "true";
}

document.getElementById("theme").addEventListener("click", () => {
  const root = document.documentElement.dataset;
  const isDark = root.theme ? root.theme === "dark" : systemIsDark.matches;
  root.theme = isDark ? "light" : "dark";
  drawVisible();
});
systemIsDark.addEventListener("change", drawVisible);

const tabs = [...document.querySelectorAll("[role=tab]")];
const panels = [...document.querySelectorAll("[role=tabpanel]")];
tabs.forEach((chosen, index) => {
  chosen.addEventListener("click", () => {
    tabs.forEach((tab) => tab.setAttribute("aria-selected", tab === chosen));
    panels.forEach((panel, other) => (panel.hidden = other !== index));
    draw(panels[index].querySelector(".chart"));
  });
});

drawVisible();
