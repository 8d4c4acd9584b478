//! Helpers for text that people read.

/// One line that is safe on a terminal: control characters become spaces, and it is cut to length.
pub fn one_line(text: &str, max_chars: usize) -> String {
    let mut line: String =
        text.chars().take(max_chars).map(|c| if c.is_control() { ' ' } else { c }).collect();
    if text.chars().nth(max_chars).is_some() {
        line.pop();
        line.push('…');
    }
    line
}

/// Such as `1 GPU` or `2 GPUs`.
pub fn count(number: impl TryInto<u64>, noun: &str) -> String {
    match number.try_into().unwrap_or(u64::MAX) {
        1 => format!("1 {noun}"),
        number => format!("{number} {noun}s"),
    }
}

/// Columns without borders. Each cell is made safe for a terminal.
pub fn table<const N: usize>(
    header: [&str; N],
    rows: impl IntoIterator<Item = [String; N]>,
) -> String {
    let mut table = comfy_table::Table::new();
    table.load_style(comfy_table::presets::NOTHING).set_header(header);
    for row in rows {
        table.add_row(row.map(|cell| one_line(&cell, 300)));
    }
    table.column_iter_mut().for_each(|column| _ = column.set_padding((0, 2)));
    table.trim_fmt()
}

/// The name that was probably meant.
pub fn closest<'a>(given: &str, names: impl IntoIterator<Item = &'a str>) -> Option<&'a str> {
    let distances = names.into_iter().map(|name| (strsim::damerau_levenshtein(given, name), name));
    distances
        .filter(|&(distance, name)| distance <= name.len().div_ceil(4))
        .min()
        .map(|(_, name)| name)
}

/// The way out of an unknown name: the one that was probably meant, or else all of them.
pub fn suggest<'a>(given: &str, names: impl IntoIterator<Item = &'a str> + Clone) -> String {
    if let Some(name) = closest(given, names.clone()) {
        return format!("did you mean `{name}`?");
    }
    match names.into_iter().collect::<Vec<_>>().as_slice() {
        [] => "there are none".into(),
        names => format!("choose from {}", names.join(", ")),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_line_holds_no_escape_and_is_cut_between_characters() {
        assert_eq!(one_line("a\x1b[2J\nb", 20), "a [2J b");
        assert_eq!(one_line("ééééé", 3), "éé…");
        assert_eq!(one_line("ééé", 3), "ééé");
    }

    #[test]
    fn suggests_a_near_name_or_lists_all() {
        assert_eq!(suggest("fiof", ["fifo", "sjf"]), "did you mean `fifo`?");
        assert_eq!(suggest("best", ["fifo", "sjf"]), "choose from fifo, sjf");
        assert_eq!(suggest("best", []), "there are none");
    }
}
