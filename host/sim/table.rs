//! Reads a table with a header from CSV as people and spreadsheets write it.

use anyhow::{Result, anyhow, bail, ensure};
use csv::{Reader, ReaderBuilder, StringRecord};

use crate::model::Span;
use crate::text::one_line;

const DELIMITERS: [u8; 4] = [b',', b';', b'\t', b'|'];
/// How far down the header may be, below titles and comments.
const HEADER_SEARCH_LINES: usize = 50;
const NOT_GIVEN: [&str; 7] = ["na", "n/a", "#n/a", "nan", "null", "none", "-"];

pub struct Table<'a> {
    /// In lower case with underscores, except for what follows a dot.
    pub columns: Vec<String>,
    reader: Reader<&'a [u8]>,
    record: StringRecord,
    lines_above: u64,
}

/// A column's position.
#[derive(Clone, Copy)]
pub struct Column(pub usize);

impl<'a> Table<'a> {
    /// The header is the first line that names one of the `known` columns.
    pub fn new(text: &'a str, known: &[&str]) -> Option<Self> {
        let mut rest = text;
        for lines_above in 0..HEADER_SEARCH_LINES as u64 {
            let (line, below) = rest.split_once('\n').unwrap_or((rest, ""));
            let recognised = |delimiter| {
                let columns = header(&mut reader(line, delimiter));
                (
                    columns.iter().filter(|column| known.contains(&column.as_str())).count(),
                    delimiter,
                )
            };
            if let Some((1.., delimiter)) =
                DELIMITERS.into_iter().rev().map(recognised).max_by_key(|&(count, _)| count)
            {
                let mut reader = reader(rest, delimiter);
                return Some(Self {
                    columns: header(&mut reader),
                    reader,
                    record: StringRecord::new(),
                    lines_above,
                });
            }
            rest = below;
        }
        None
    }

    pub fn column(&self, name: &str) -> Option<Column> {
        self.columns.iter().position(|column| column == name).map(Column)
    }

    pub fn check_header(&self) -> Result<()> {
        for (position, name) in self.columns.iter().enumerate() {
            ensure!(
                name.is_empty() || !self.columns[..position].contains(name),
                "the header has two columns named `{name}`; remove one"
            );
        }
        Ok(())
    }

    /// Passes over blank rows, comments and repeats of the header.
    pub fn next_row(&mut self) -> Result<Option<Row<'_>>> {
        while self.reader.read_record(&mut self.record)? {
            let Some(first) = self.record.iter().map(str::trim).find(|cell| !cell.is_empty())
            else {
                continue;
            };
            let is_comment =
                first.starts_with("# ") || (first.starts_with('#') && self.record.len() == 1);
            let is_header = first.starts_with(char::is_alphabetic)
                && self
                    .record
                    .iter()
                    .zip(&self.columns)
                    .all(|(cell, column)| normalise(cell) == *column);
            if is_comment || is_header {
                continue;
            }
            let line = self.lines_above + self.record.position().map_or(0, csv::Position::line);
            let (cells, columns) = (self.record.len(), self.columns.len());
            if self.record.iter().skip(columns).any(|cell| !cell.trim().is_empty()) {
                bail!(
                    "line {line} has {cells} cells and the header has {columns}; put quotes round a cell that holds the separator"
                );
            }
            return Ok(Some(Row { line, record: &self.record, columns: &self.columns }));
        }
        Ok(None)
    }
}

fn reader(text: &str, delimiter: u8) -> Reader<&[u8]> {
    ReaderBuilder::new()
        .delimiter(delimiter)
        .has_headers(false)
        .flexible(true)
        .from_reader(text.as_bytes())
}

fn header(reader: &mut Reader<&[u8]>) -> Vec<String> {
    reader.records().flatten().next().iter().flatten().map(normalise).collect()
}

fn normalise(heading: &str) -> String {
    let heading = heading.trim().trim_matches('"');
    let (name, key) = heading.split_at(heading.find('.').unwrap_or(heading.len()));
    name.to_lowercase().replace([' ', '-'], "_") + key
}

pub struct Row<'a> {
    pub line: u64,
    record: &'a StringRecord,
    columns: &'a [String],
}

impl Row<'_> {
    /// None if there is no such column, or the cell is empty.
    pub fn text(&self, column: Option<Column>) -> Option<&str> {
        self.record.get(column?.0).map(str::trim).filter(|cell| !cell.is_empty())
    }

    /// `expected` completes "must be …" in the error.
    pub fn parse<T>(
        &self,
        column: Option<Column>,
        expected: &str,
        parse: impl FnOnce(&str) -> Option<T>,
    ) -> Result<Option<T>> {
        let (Some(Column(position)), Some(cell)) = (column, self.text(column)) else {
            return Ok(None);
        };
        match parse(cell) {
            None if !NOT_GIVEN.iter().any(|word| cell.eq_ignore_ascii_case(word)) => {
                let hint = if cell.contains(',') {
                    "; write it with a decimal point and no thousands separator"
                } else {
                    ""
                };
                bail!(
                    "line {}: `{}` must be {expected}, not `{}`{hint}",
                    self.line,
                    self.columns[position],
                    one_line(cell, 40)
                )
            }
            value => Ok(value),
        }
    }

    pub fn required<T>(&self, Column(position): Column, value: Option<T>) -> Result<T> {
        value.ok_or_else(|| {
            anyhow!(
                "line {}: `{}` has no value, and every job needs one",
                self.line,
                self.columns[position]
            )
        })
    }

    pub fn seconds(&self, column: Option<Column>) -> Result<Option<Span>> {
        self.parse(column, "a number of seconds from 0 to 8e9", |cell| {
            Span::from_secs_f64(number(cell)?)
        })
    }

    pub fn whole(&self, column: Option<Column>) -> Result<Option<u32>> {
        let fits =
            |value: &f64| value.fract() == 0.0 && (0.0..=f64::from(u32::MAX)).contains(value);
        self.parse(column, "a whole number that is not negative", |cell| {
            number(cell).filter(fits).map(|value| value as u32)
        })
    }

    pub fn amount(&self, column: Option<Column>) -> Result<Option<f64>> {
        self.parse(column, "a number that is not negative", |cell| {
            number(cell).filter(|&value| value >= 0.0)
        })
    }

    pub fn percent(&self, column: Option<Column>) -> Result<Option<f64>> {
        let within = |value: &f64| (0.0..=100.0).contains(value);
        self.parse(column, "a percentage from 0 to 100", |cell| {
            number(cell.trim_end_matches(['%', ' '])).filter(within)
        })
    }

    pub fn flag(&self, column: Option<Column>) -> Result<Option<bool>> {
        self.parse(column, "true or false, or 1 or 0", |cell| {
            match cell.to_ascii_lowercase().as_str() {
                "1" | "1.0" | "true" | "t" | "yes" | "y" => Some(true),
                "0" | "0.0" | "false" | "f" | "no" | "n" => Some(false),
                _ => None,
            }
        })
    }
}

/// A comma is a decimal point only where it cannot be a thousands separator.
fn number(cell: &str) -> Option<f64> {
    let with_comma = || {
        let (whole, fraction) = cell.split_once(',')?;
        let ambiguous = fraction.len() == 3 && whole.len() <= 3 && whole != "0";
        (!ambiguous).then(|| format!("{whole}.{fraction}").parse().ok())?
    };
    cell.parse().ok().or_else(with_comma).filter(|value: &f64| value.is_finite())
}
