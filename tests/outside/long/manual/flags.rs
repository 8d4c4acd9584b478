//! The commands and flags that the manual shows exist, even in blocks that cannot run here.

use std::collections::BTreeMap;

use super::page::Page;
use crate::support::{hotberth, succeeds};

/// Lists the arguments of each call of `hotberth`, up to a job's own command or the shell's syntax.
fn calls(page: &Page) -> Vec<Vec<String>> {
    let ends = |word: &str| word == "--" || word.starts_with(['#', '|', '&', ';', '>', '\'']);
    let arguments = |line: &str| {
        let mut words = line.split_whitespace().skip_while(|word| ["$", "sudo"].contains(word));
        words.next().filter(|word| *word == "hotberth" || word.ends_with("$(hotberth"))?;
        Some(words.take_while(|word| !ends(word)).map(str::to_owned).collect())
    };
    let shell = String::from_iter(page.shell_blocks().map(|block| &*block.text));
    shell.replace("\\\n", " ").lines().filter_map(arguments).collect()
}

#[test]
fn every_command_and_flag_that_is_shown_exists() {
    let (mut helps, mut unknown) = (BTreeMap::new(), Vec::new());
    for page in Page::all() {
        for words in calls(&page).iter().filter(|words| !words.is_empty()) {
            let depth = if ["policy", "service"].contains(&&*words[0]) { 2 } else { 1 };
            let name = Vec::from_iter(words.iter().take(depth).cloned());
            let ask = || succeeds(hotberth(["help"]).args(&name));
            let help: &String = helps.entry(name.clone()).or_insert_with(ask);
            let flags = words.iter().filter(|word| word.starts_with("--"));
            for flag in flags.filter_map(|word| word.split(['=', ')']).next()) {
                if !help.split_whitespace().any(|word| word.trim_end_matches('.') == flag) {
                    unknown.push(format!("{}: {} {flag}", page.name, name.join(" ")));
                }
            }
        }
    }
    assert!(helps.len() > 30 && unknown.is_empty(), "{}", unknown.join("\n"));
}
