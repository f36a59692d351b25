const PAPER_WIDTH = 840, NARROW_BELOW = 760;
const hasTouch = matchMedia("(any-pointer: coarse)").matches;

// Draws `wide`, or `narrow` where there is no room for it, and again whenever the width changes.
function draw(id, wide, narrow, toolbar) {
  const plot = document.getElementById(id);
  let drawnWidth;

  function drawAt(width) {
    if (!width || width === drawnWidth) return;
    drawnWidth = width;
    const isNarrow = width < NARROW_BELOW;
    const {data, layout} = structuredClone(isNarrow ? narrow : wide);
    const zooms = !isNarrow && !hasTouch;  // a finger on a plot means to scroll the page
    Plotly.newPlot(plot, data, {...layout, width, dragmode: zooms && "zoom"}, {
      displaylogo: false,
      showSendToCloud: false,  // left to itself, plotly offers a button that uploads the figure
      displayModeBar: toolbar && zooms && "hover",
      showAxisDragHandles: zooms,
    });
  }

  const fit = () => drawAt(plot.clientWidth);
  fit();
  new ResizeObserver(() => requestAnimationFrame(fit)).observe(plot);
  addEventListener("beforeprint", () => drawAt(PAPER_WIDTH));  // no resize is seen in time for a printer
  addEventListener("afterprint", fit);
}
