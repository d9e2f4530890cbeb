//! Charts, as SVG.

use anyhow::Result;
use plotters::prelude::*;
use serde_json::{Value, json};

const SIZE: (u32, u32) = (960, 200);
/// Blue and orange, which most people with a colour deficiency can tell apart.
const COLOURS: [RGBColor; 2] = [RGBColor(0x1f, 0x6f, 0xb2), RGBColor(0xe0, 0x7b, 0x00)];

pub struct Chart<'a> {
    pub x_label: &'a str,
    pub y_label: &'a str,
    /// Up to two lines, each with its name.
    pub lines: Vec<(&'a str, Vec<(f64, f64)>)>,
    /// A point to draw attention to, with its name.
    pub mark: Option<(&'a str, (f64, f64))>,
}

impl Chart<'_> {
    /// The drawing and its legend, for the page's template.
    pub fn render(&self) -> Result<Value> {
        let names = self
            .lines
            .iter()
            .map(|line| line.0)
            .chain(self.mark.map(|mark| mark.0));
        let legend = names.zip(COLOURS).map(|(name, RGBColor(red, green, blue))| {
            json!({"name": name, "colour": format!("rgb({red}, {green}, {blue})")})
        });
        Ok(json!({"svg": self.draw()?, "legend": Value::from_iter(legend)}))
    }

    fn draw(&self) -> Result<String> {
        let points = self.lines.iter().flat_map(|(_, points)| points);
        let (right, top) = points.fold((0f64, 0f64), |(right, top), &(x, y)| {
            (right.max(x), top.max(y))
        });
        let axis = |most: f64, slack: f64| 0.0..if most > 0.0 { most * slack } else { 1.0 };
        // Ticks fall on short decimals, but their binary form is not quite that.
        let label = |tick: &f64| (*tick as f32).to_string();
        let mut svg = String::new();
        {
            let area = SVGBackend::with_string(&mut svg, SIZE).into_drawing_area();
            let mut chart = ChartBuilder::on(&area)
                .margin(8)
                .margin_right(20)
                .x_label_area_size(40)
                .y_label_area_size(70)
                .build_cartesian_2d(axis(right, 1.01), axis(top, 1.08))?;
            chart
                .configure_mesh()
                .max_light_lines(0)
                .bold_line_style(BLACK.mix(0.08))
                .axis_style(BLACK.mix(0.4))
                .label_style(("sans-serif", 16))
                .y_labels(6)
                .x_label_formatter(&label)
                .y_label_formatter(&label)
                .x_desc(self.x_label)
                .y_desc(self.y_label)
                .draw()?;
            for ((_, points), colour) in self.lines.iter().zip(COLOURS) {
                let line = AreaSeries::new(points.iter().copied(), 0.0, colour.mix(0.15));
                chart.draw_series(line.border_style(colour))?;
            }
            chart.draw_series(
                self.mark
                    .map(|(_, point)| Circle::new(point, 6, COLOURS[1].filled())),
            )?;
            area.present()?;
        }
        Ok(svg)
    }
}
