// The interactive timeline. nscommon/render/interactive.py encodes its data.
// Text from a profile is only ever drawn on the canvas or assigned to textContent.

const AXIS_HEIGHT = 22;
const LABEL_HEIGHT = 18;
const ROW_HEIGHT = 17;
const MIN_VIEW_NS = 50;
const HIT_RADIUS_PX = 3;
const MIN_DRAG_PX = 4;
const MAX_TOOLTIP_LENGTH = 600;
const SCROLL_LATCH_MS = 300;
const [INK, MUTED, MARK] = ["#1f2933", "#52606d", "#d4006a"];
const TIME_UNITS = [[1e9, "s"], [1e6, "ms"], [1e3, "µs"], [1, "ns"]];

function findTimeUnit(ns) {
  return TIME_UNITS.find(([size]) => Math.abs(ns) >= size) ?? TIME_UNITS.at(-1);
}

function formatTime(ns, digits = 3) {
  const [size, unit] = findTimeUnit(ns);
  return `${Number((ns / size).toPrecision(digits))} ${unit}`;
}

function decodeDeltas(deltas) {
  let sum = 0;
  return Float64Array.from(deltas, (delta) => (sum += delta));
}

function isDarkColor(color) {
  const [red, green, blue] = [1, 3, 5].map((index) => parseInt(color.slice(index, index + 2), 16));
  return 0.299 * red + 0.587 * green + 0.114 * blue < 130;
}

let lastPageWheelTime = -Infinity;
addEventListener("wheel", (event) => {
  if (!event.defaultPrevented) lastPageWheelTime = event.timeStamp;
}, { passive: true });

class Timeline {
  constructor(figure, data) {
    this.figure = figure;
    this.data = data;
    this.starts = decodeDeltas(data.startDeltas);
    this.ends = this.starts.map((start, index) => start + data.durations[index]);
    this.launches = decodeDeltas(data.launchDeltas);
    this.types = data.types.map((codes) => {
      const [name, color, ...details] = codes.map((code) => data.strings[code]);
      return { name, color, label: details.pop(), details, textColor: isDarkColor(color) ? "#fff" : INK };
    });
    this.hovered = this.selected = -1;
    this.highlight = null;
    this.layOutRows();
    this.createControls();
    this.addPointerListeners();
    this.canvas.onkeydown = (event) => this.handleKey(event);
    this.resetView();
    new ResizeObserver(() => this.draw()).observe(this.canvas);
  }

  /** Each row holds the events [first, stop) of one track and depth, sorted by start. */
  layOutRows() {
    let [first, y, previousTrack] = [0, AXIS_HEIGHT, -1];
    this.rows = this.data.rows.map(([track, , count]) => {
      const label = track === previousTrack ? null : this.data.tracks[track];
      y += label === null ? 0 : LABEL_HEIGHT;
      const row = { label, track, y, first, stop: first + count };
      [first, y, previousTrack] = [row.stop, y + ROW_HEIGHT, track];
      return row;
    });
    this.height = y + 4;
  }

  createControls() {
    this.canvas = createElement("canvas", { tabIndex: 0, role: "application", ariaLabel: "Interactive timeline" });
    this.canvas.style.height = `${this.height}px`;
    this.search = createElement("input", { type: "search", placeholder: "Search names", ariaLabel: "Search names" });
    this.search.oninput = () => this.searchNames();
    this.search.onkeydown = (event) => {
      if (event.key === "Enter") this.selectNextMatch(event.shiftKey ? -1 : 1);
    };
    this.status = createElement("output");
    this.tooltip = createElement("dl", { className: "tooltip details", role: "tooltip", hidden: true });
    this.details = createElement("dl", { className: "selection details", ariaLive: "polite", hidden: true });
    const toolbar = createElement("div", { className: "toolbar" }, this.search,
      createButton("Next", () => this.selectNextMatch(1), { ariaLabel: "Next match" }),
      createButton("+", () => this.zoom(0.5), { ariaLabel: "Zoom in" }),
      createButton("−", () => this.zoom(2), { ariaLabel: "Zoom out" }),
      createButton("Reset", () => { this.clearMarks(); this.resetView(); }), this.status);
    const note = createElement("p", { className: "note", hidden: !this.data.note }, this.data.note);
    const help = createElement("p", { className: "aside" },
      "Scroll to zoom, drag to pan, click for details, double-click to fit. Keys: W and S zoom, A and D pan, "
      + "0 resets. The arrows zoom and pan too, or move the selection; Enter selects and Escape clears.");
    this.figure.prepend(createElement("div", { className: "explorer" },
      toolbar, note, this.canvas, this.details, help, this.tooltip));
    this.figure.classList.add("interactive");
  }

  addPointerListeners() {
    const canvas = this.canvas;
    let drag = null;
    canvas.addEventListener("wheel", (event) => {
      // The page keeps scrolling if it already was, or if there is nothing to zoom out of.
      const isFullView = this.viewEnd - this.viewStart >= this.data.end - this.data.start;
      const isScrolling = event.timeStamp - lastPageWheelTime < SCROLL_LATCH_MS;
      if (!event.ctrlKey && (isScrolling || (isFullView && event.deltaY > 0))) return;
      event.preventDefault();
      const pixels = event.deltaMode ? 30 : 1;
      if (Math.abs(event.deltaX) > Math.abs(event.deltaY)) this.pan(event.deltaX * pixels / canvas.clientWidth);
      else this.zoom(Math.exp(event.deltaY * pixels * 0.003), event.offsetX / canvas.clientWidth);
      this.hover(event);
    }, { passive: false });
    canvas.onpointerdown = (event) => {
      if (event.button !== 0) return;
      drag = { x: event.clientX, hasMoved: false };
      canvas.setPointerCapture(event.pointerId);
    };
    canvas.onpointermove = (event) => {
      if (!drag) return this.hover(event);
      drag.hasMoved ||= Math.abs(event.clientX - drag.x) >= MIN_DRAG_PX;
      if (!drag.hasMoved) return;
      this.pan((drag.x - event.clientX) / canvas.clientWidth);
      drag.x = event.clientX;
      this.hover(null);
    };
    canvas.onpointerup = (event) => {
      if (drag && !drag.hasMoved) this.select(this.findEventAt(event.offsetX, event.offsetY));
      drag = null;
    };
    canvas.onpointercancel = () => { drag = null; };
    canvas.onpointerleave = () => this.hover(null);
    canvas.ondblclick = () => this.selected >= 0 && this.fitEvent(this.selected);
  }

  handleKey(event) {
    if (event.ctrlKey || event.metaKey || event.altKey) return;
    const hasSelection = this.selected >= 0;
    const [zoomIn, zoomOut] = [() => this.zoom(0.5), () => this.zoom(2)];
    const [panLeft, panRight] = [() => this.pan(-0.2), () => this.pan(0.2)];
    const action = {
      w: zoomIn, "+": zoomIn, "=": zoomIn, s: zoomOut, "-": zoomOut, a: panLeft, d: panRight,
      arrowleft: hasSelection ? () => this.moveSelection(-1, 0) : panLeft,
      arrowright: hasSelection ? () => this.moveSelection(1, 0) : panRight,
      arrowup: hasSelection ? () => this.moveSelection(0, -1) : zoomIn,
      arrowdown: hasSelection ? () => this.moveSelection(0, 1) : zoomOut,
      enter: () => hasSelection ? this.fitEvent(this.selected)
        : this.select(this.findNearest(this.rows[0], (this.viewStart + this.viewEnd) / 2)),
      escape: () => this.clearMarks(),
      0: () => this.resetView(),
      "/": () => this.search.focus(),
    }[event.key.toLowerCase()];
    if (!action) return;
    event.preventDefault();
    action();
  }

  setView(start, end) {
    const length = Math.min(Math.max(end - start, MIN_VIEW_NS), Math.max(this.data.end - this.data.start, 1));
    this.viewStart = Math.max(Math.min(start, this.data.end - length), this.data.start);
    this.viewEnd = this.viewStart + length;
    Object.assign(this.figure.dataset, { viewStart: this.viewStart, viewEnd: this.viewEnd });
    this.requestDraw();
  }

  resetView() {
    this.setView(this.data.start, this.data.end);
  }

  /** Scale the visible duration by `factor`, keeping the point at the fraction `anchor` in place. */
  zoom(factor, anchor = 0.5) {
    const length = this.viewEnd - this.viewStart;
    const newLength = Math.max(length * factor, MIN_VIEW_NS);
    const start = this.viewStart + anchor * (length - newLength);
    this.setView(start, start + newLength);
  }

  pan(fraction) {
    const offset = fraction * (this.viewEnd - this.viewStart);
    this.setView(this.viewStart + offset, this.viewEnd + offset);
  }

  fitEvent(index) {
    const margin = Math.max(this.ends[index] - this.starts[index], MIN_VIEW_NS);
    this.setView(this.starts[index] - margin, this.ends[index] + margin);
  }

  getType(index) {
    return this.types[this.data.type[index]];
  }

  getRow(index) {
    return this.rows.find((row) => index < row.stop);
  }

  getDistance(index, time) {
    return Math.max(this.starts[index] - time, time - this.ends[index], 0);
  }

  findNearest(row, time) {
    let nearest = row.first;
    for (let index = row.first; index < row.stop; index++) {
      if (this.getDistance(index, time) <= this.getDistance(nearest, time)) nearest = index;
    }
    return nearest;
  }

  findEventAt(x, y) {
    const row = this.rows.find((row) => y >= row.y && y < row.y + ROW_HEIGHT);
    if (!row) return -1;
    const nsPerPixel = (this.viewEnd - this.viewStart) / this.canvas.clientWidth;
    const time = this.viewStart + x * nsPerPixel;
    const index = this.findNearest(row, time);
    return this.getDistance(index, time) <= HIT_RADIUS_PX * nsPerPixel ? index : -1;
  }

  fillDetails(list, index, maxLength) {
    const type = this.getType(index);
    const count = this.data.counts?.[index] ?? 1;
    const launch = this.launches[index];
    const entries = [
      [count > 1 ? `Longest of ${count} merged events` : "Name", type.name],
      [count > 1 ? "Span" : "Duration", formatTime(this.data.durations[index])],
      ["Start", formatTime(this.starts[index], 7)],
      ["Track", this.data.tracks[this.getRow(index).track]],
      ...this.data.detailLabels.map((label, column) => [label, type.details[column]]),
    ];
    if (launch >= 0) {
      const isMerged = (this.data.counts?.[launch] ?? 1) > 1;
      const name = isMerged ? "One of the merged calls" : this.getType(launch).name;
      entries.push(["Launch call", `${name} at ${formatTime(this.starts[launch], 7)}`]);
    }
    list.replaceChildren(...entries.filter(([, value]) => value).flatMap(([label, value]) => [
      createElement("dt", {}, label),
      createElement("dd", {}, value.length > maxLength ? `${value.slice(0, maxLength)}… (click for all)` : value),
    ]));
  }

  hover(event) {
    const index = event ? this.findEventAt(event.offsetX, event.offsetY) : -1;
    if (index !== this.hovered) {
      if (index >= 0) this.fillDetails(this.tooltip, index, MAX_TOOLTIP_LENGTH);
      this.hovered = index;
      this.requestDraw();
    }
    this.tooltip.hidden = index < 0;
    if (index < 0) return;
    const { offsetWidth: width, offsetHeight: height, style } = this.tooltip;
    const fitsBelow = event.clientY + 18 + height <= innerHeight;
    style.left = `${Math.max(Math.min(event.clientX + 12, document.documentElement.clientWidth - width - 4), 0)}px`;
    style.top = `${Math.max(fitsBelow ? event.clientY + 18 : event.clientY - height - 12, 0)}px`;
  }

  select(index) {
    this.selected = index;
    this.details.hidden = index < 0;
    this.requestDraw();
    if (index < 0) return;
    this.fillDetails(this.details, index, Infinity);
    const launch = this.launches[index];
    const [start, end] = [Math.min(this.starts[launch], this.starts[index]), this.ends[index]];
    const showLaunch = () => this.setView(start - 0.1 * (end - start), end + 0.1 * (end - start));
    if (launch >= 0) this.details.lastChild.append(" ", createButton("Show", showLaunch));
  }

  moveSelection(eventOffset, rowOffset) {
    const current = this.getRow(this.selected);
    const row = this.rows[this.rows.indexOf(current) + rowOffset] ?? current;
    const index = row === current ? Math.min(Math.max(this.selected + eventOffset, row.first), row.stop - 1)
      : this.findNearest(row, (this.starts[this.selected] + this.ends[this.selected]) / 2);
    this.select(index);
    if (this.ends[index] < this.viewStart || this.starts[index] > this.viewEnd) {
      this.pan((this.starts[index] - this.viewStart) / (this.viewEnd - this.viewStart) - 0.5);
    }
  }

  /** Dim all but the events at `indices`, and shade `intervals`, a flat array of starts and ends. */
  setHighlight(indices, intervals, message) {
    const mask = new Uint8Array(this.starts.length);
    for (const index of indices) mask[index] = 1;
    indices.sort((a, b) => this.starts[a] - this.starts[b]);
    this.highlight = message ? { indices, mask, intervals, position: -1 } : null;
    this.status.value = message;
    this.requestDraw();
  }

  clearMarks() {
    this.search.value = "";
    this.setHighlight([], [], "");
    this.select(-1);
  }

  searchNames() {
    const query = this.search.value.trim().toLowerCase();
    if (!query) return this.setHighlight([], [], "");
    const isMatch = this.types.map((type) => `${type.name}\n${type.label}`.toLowerCase().includes(query));
    const indices = [...this.starts.keys()].filter((index) => isMatch[this.data.type[index]]);
    const caveat = this.data.counts ? "; merged events count once" : "";
    this.setHighlight(indices, [], `${indices.length} ${indices.length === 1 ? "match" : "matches"}${caveat}`);
  }

  selectNextMatch(direction) {
    const { indices = [], intervals = [], position } = this.highlight ?? {};
    const count = indices.length || intervals.length / 2;
    if (!count) return;
    const next = this.highlight.position = (Math.max(position, direction < 0 ? 0 : -1) + direction + count) % count;
    if (indices.length) {
      this.select(indices[next]);
      return this.fitEvent(indices[next]);
    }
    const [start, end] = intervals.slice(2 * next, 2 * next + 2);
    this.setView(start - (end - start) / 2, end + (end - start) / 2);
  }

  showFinding(number) {
    const { title, eventDeltas, intervalDeltas } = this.data.findings[number];
    const [indices, intervals] = [[...decodeDeltas(eventDeltas)], decodeDeltas(intervalDeltas)];
    const [count, noun] = indices.length ? [indices.length, "event"] : [intervals.length / 2, "interval"];
    this.clearMarks();
    this.setHighlight(indices, intervals, `${title}: ${count} ${noun}${count === 1 ? "" : "s"} highlighted`);
    this.resetView();
  }

  requestDraw() {
    this.frameRequest ||= requestAnimationFrame(() => {
      this.frameRequest = 0;
      this.draw();
    });
  }

  draw() {
    const width = this.canvas.clientWidth;
    if (!width) return;
    [this.canvas.width, this.canvas.height] = [width, this.height].map((size) => Math.round(size * devicePixelRatio));
    const context = this.canvas.getContext("2d");
    context.scale(devicePixelRatio, devicePixelRatio);
    context.font = "11px system-ui, sans-serif";
    context.textBaseline = "middle";
    const scale = width / (this.viewEnd - this.viewStart);
    const toX = (time) => Math.min(Math.max((time - this.viewStart) * scale, -2), width + 2);
    this.drawAxis(context, width, toX);
    for (const row of this.rows) this.drawRow(context, row, toX);
    this.drawIntervals(context, toX);
    for (const index of new Set([this.selected, this.hovered])) if (index >= 0) this.drawMarks(context, index, toX);
  }

  drawAxis(context, width, toX) {
    const minStep = Math.max((this.viewEnd - this.viewStart) * 100 / width, 1);
    const magnitude = 10 ** Math.floor(Math.log10(minStep));
    const step = magnitude * [1, 2, 5, 10].find((multiple) => magnitude * multiple >= minStep);
    const [size, unit] = findTimeUnit(Math.max(Math.abs(this.viewStart), Math.abs(this.viewEnd)));
    const decimals = Math.max(0, Math.ceil(Math.log10(size / step) - 1e-9));
    for (let time = Math.ceil(this.viewStart / step) * step; time < this.viewEnd; time += step) {
      const x = Math.round(toX(time));
      context.fillStyle = "#e4e7eb";
      context.fillRect(x, 0, 1, this.height);
      context.fillStyle = MUTED;
      context.fillText(`${(time / size).toFixed(decimals)} ${unit}`, x + 4, AXIS_HEIGHT / 2);
    }
  }

  drawRow(context, row, toX) {
    context.fillStyle = INK;
    if (row.label !== null) context.fillText(row.label, 4, row.y - LABEL_HEIGHT / 2 + 1);
    // Events under a pixel wide are summed per pixel column, so that their height shows their busy share.
    let [column, columnShare, columnIndex, columnIsMarked] = [-Infinity, 0, -1, false];
    const isMarked = (index) => this.highlight?.mask[index] === 1;
    const fillBar = (index, x, width, share) => {
      const height = Math.max((ROW_HEIGHT - 1) * Math.min(share, 1), isMarked(index) ? 8 : 2);
      const isDimmed = this.highlight && !this.highlight.intervals.length && !isMarked(index);
      context.globalAlpha = isDimmed ? 0.18 : 1;
      context.fillStyle = this.getType(index).color;
      context.fillRect(x, row.y + ROW_HEIGHT - 1 - height, width, height);
    };
    for (let index = row.first; index < row.stop && this.starts[index] <= this.viewEnd; index++) {
      if (this.ends[index] < this.viewStart) continue;
      const x = toX(this.starts[index]);
      const width = toX(this.ends[index]) - x;
      const share = (this.data.busyPercent?.[index] ?? 100) / 100;
      if (width >= 1) {
        fillBar(index, x, width > 3 ? width - 0.7 : width, share);
        if (width > 28 && share > 0.8) this.drawLabel(context, index, x, row.y, width);
        continue;
      }
      if (Math.floor(x) !== column) {
        if (columnIndex >= 0) fillBar(columnIndex, column, 1, columnShare);
        [column, columnShare, columnIndex, columnIsMarked] = [Math.floor(x), 0, index, false];
      }
      columnShare += width * share;
      if (!columnIsMarked && isMarked(index)) [columnIndex, columnIsMarked] = [index, true];
    }
    if (columnIndex >= 0) fillBar(columnIndex, column, 1, columnShare);
    context.globalAlpha = 1;
  }

  drawLabel(context, index, x, y, width) {
    const type = this.getType(index);
    const count = this.data.counts?.[index] ?? 1;
    const label = count > 1 ? `${count} events` : type.label;
    const maxLength = Math.floor((width - 6) / 6.4);
    context.fillStyle = context.globalAlpha < 1 ? MUTED : type.textColor;
    context.globalAlpha = 1;
    const text = label.length > maxLength ? `${label.slice(0, maxLength - 1)}…` : label;
    context.fillText(text, Math.max(x, 0) + 3, y + ROW_HEIGHT / 2, width - 6);
  }

  drawIntervals(context, toX) {
    const intervals = this.highlight?.intervals ?? [];
    for (const [alpha, y, height] of [[0.16, AXIS_HEIGHT, this.height], [1, AXIS_HEIGHT - 4, 3]]) {
      context.beginPath();
      let previousEnd = -Infinity;
      for (let index = 0; index < intervals.length; index += 2) {
        const x = Math.max(Math.floor(toX(intervals[index])), previousEnd);
        previousEnd = Math.max(Math.ceil(toX(intervals[index + 1])), x);
        if (previousEnd > x) context.rect(x, y, previousEnd - x, height);
      }
      [context.fillStyle, context.globalAlpha] = [MARK, alpha];
      context.fill();
    }
  }

  /** Outline an event, and connect it to its launch call or to the GPU work that it launched. */
  drawMarks(context, index, toX) {
    const outline = (event) => {
      const [x, y] = [toX(this.starts[event]), this.getRow(event).y];
      context.rect(x - 1, y - 1, toX(this.ends[event]) - x + 2, ROW_HEIGHT + 1);
      return [x, y + ROW_HEIGHT / 2];
    };
    const launch = this.launches[index];
    const partner = launch >= 0 ? launch : this.launches.indexOf(index);
    context.beginPath();
    const from = outline(index);
    if (partner >= 0) {
      const to = outline(partner);
      context.moveTo(...from);
      context.lineTo(...to);
    }
    [context.strokeStyle, context.lineWidth] = [MARK, 1.5];
    context.stroke();
  }
}

const timelines = JSON.parse(document.getElementById("timeline-data").textContent)
  .map((data, index) => new Timeline(document.getElementById(`timeline-${index}`), data));

for (const link of document.querySelectorAll("a[data-finding]")) {
  link.addEventListener("click", () => timelines[link.dataset.timeline].showFinding(link.dataset.finding));
}
