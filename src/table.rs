//! The look of every table that the command prints.

use comfy_table::{CellAlignment, Table, presets};

/// A table with no borders, whose first `figures` columns are aligned to the right.
pub fn plain(rows: impl IntoIterator<Item = impl Into<comfy_table::Row>>, figures: usize) -> Table {
    let mut table = Table::new();
    table.load_style(presets::NOTHING).add_rows(rows);
    for (index, column) in table.column_iter_mut().enumerate() {
        column.set_padding((0, 2));
        if index < figures {
            column.set_cell_alignment(CellAlignment::Right);
        }
    }
    table
}
