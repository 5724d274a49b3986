//! The report's drawings, as inline SVG that takes its colours from the style sheet.

use std::fmt::{self, Write};

use couloir::format_size;

use super::html::{kind_name, subject_class, subject_title};
use super::study::Study;
use crate::layout::{Kind, Layout};
use crate::trace::Trace;
use crate::words::count;

const LEFT: f64 = 76.0;
const TOP: f64 = 22.0;
const WIDTH: f64 = 876.0;
const HEIGHT: f64 = 270.0;
/// Columns across the widest address map.
const COLUMNS: u64 = 720;

/// Live bytes as an area, and each allocator's held bytes as a line.
pub(super) fn timeline(page: &mut String, study: &Study, trace: &Trace) -> fmt::Result {
    let summary = &trace.summary;
    let highest = study.findings.iter().map(|finding| finding.peak_held_bytes).max().unwrap_or(0).max(1);
    let tick = highest.div_ceil(7).checked_next_power_of_two().unwrap_or(highest);
    let ticks = highest.div_ceil(tick);
    let y = |bytes: u64| TOP + HEIGHT * (1.0 - bytes as f64 / (tick as f64 * ticks as f64));
    let x = |event: u64| LEFT + WIDTH * event as f64 / summary.events as f64;
    let bottom = y(0);

    page.push_str(
        r#"<svg id="timeline" viewBox="0 0 960 320" role="img" aria-label="Live and held bytes over time">"#,
    );
    for bytes in (0..=ticks).map(|index| index.saturating_mul(tick)) {
        let (y, label) = (y(bytes), format_size(bytes).replace(".00", ""));
        write!(page, r#"<path class="grid" d="M{LEFT} {y:.1}h{WIDTH}"/>"#)?;
        write!(page, r#"<text x="{}" y="{:.1}" text-anchor="end">{label}</text>"#, LEFT - 8.0, y + 4.0)?;
    }
    for (event, anchor) in [(0, "start"), (summary.events / 2, "middle"), (summary.events, "end")] {
        let label = count(event);
        write!(page, r#"<text x="{:.1}" y="312" text-anchor="{anchor}">event {label}</text>"#, x(event))?;
    }
    write!(page, r#"<path class="area" d="M{LEFT} {bottom}{}V{bottom}z"/>"#, steps(&study.live, y))?;
    for finding in study.findings.iter().rev() {
        let (class, start) = (subject_class(finding.subject), y(finding.held[0]));
        let (title, peak) = (subject_title(finding.subject), format_size(finding.peak_held_bytes));
        write!(page, r#"<path class="line {class}" d="M{LEFT} {start:.1}{}">"#, steps(&finding.held, y))?;
        write!(page, "<title>{title}: up to {peak}</title></path>")?;
    }
    let (event, name) =
        trace.failure.map_or((summary.peak_event, "peak"), |failure| (failure.event, "failure"));
    let mark = (x(event) + WIDTH / summary.events as f64 / 2.0).min(LEFT + WIDTH);
    write!(page, r#"<path class="peak" d="M{mark:.1} {}V{bottom}"/>"#, TOP - 4.0)?;
    let label = mark.clamp(LEFT + 14.0, LEFT + WIDTH - 14.0);
    write!(page, r#"<text x="{label:.1}" y="12" text-anchor="middle">{name}</text></svg>"#)
}

/// A staircase across the plot, with one tread for each run of equal points.
fn steps(points: &[u64], y: impl Fn(u64) -> f64) -> String {
    let mut passed = 0;
    let tread = |run: &[u64]| {
        passed += run.len();
        format!("V{:.1}H{:.1}", y(run[0]), LEFT + WIDTH * passed as f64 / points.len() as f64)
    };
    points.chunk_by(|a, b| a == b).map(tread).collect()
}

/// Held memory from left to right. Each column stacks the kinds in its share of the addresses.
pub(super) fn address_map(page: &mut String, layout: &Layout, widest: u64) -> fmt::Result {
    let column_bytes = widest.div_ceil(COLUMNS).max(1);
    let (mut columns, mut offset) = (Vec::<[u64; 6]>::new(), 0);
    for &(kind, mut bytes) in layout.runs() {
        while bytes > 0 {
            let (column, taken) =
                ((offset / column_bytes) as usize, bytes.min(column_bytes - offset % column_bytes));
            columns.resize(column + 1, [0; 6]);
            columns[column][kind as usize] += taken;
            (offset, bytes) = (offset + taken, bytes - taken);
        }
    }
    write!(page, r#"<svg class="map" viewBox="0 0 {COLUMNS} 100" preserveAspectRatio="none" role="img" "#)?;
    page.push_str(r#"aria-label="Address map">"#);
    // Each kind is drawn from the floor up to its own top, and then the kinds below are drawn over it.
    for kind in
        Kind::ALL.into_iter().rev().filter(|&kind| columns.iter().any(|column| column[kind as usize] > 0))
    {
        let top = |column: &[u64; 6]| {
            let share =
                column[..=kind as usize].iter().sum::<u64>() as f64 / column.iter().sum::<u64>() as f64;
            100 - (100.0 * share).round() as u8
        };
        let tops: Vec<u8> = columns.iter().map(top).collect();
        let outline: String =
            tops.chunk_by(|a, b| a == b).map(|run| format!("V{}h{}", run[0], run.len())).collect();
        let name = kind_name(kind);
        write!(page, r#"<path class="{name}" d="M0 100{outline}V100z"><title>{name}</title></path>"#)?;
    }
    page.write_str("</svg>")
}
