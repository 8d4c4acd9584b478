//! Runs the commands of every `sh` and `console` block, except those in `omissions.rs`.
//!
//! Each page has its own reader, who types the commands in the page's order. Every command must
//! succeed, and so must every job that it submits. `MANUAL_PAGE=jobs` runs only the pages that have
//! this word in their paths.

use std::sync::Mutex;
use std::thread;

use super::fixtures;
use super::omissions::is_omitted;
use super::page::{Block, Page, Step};
use super::reader::Reader;

const PAGES_AT_ONCE: usize = 3;

/// Saves a batch script under the name by which the next block submits it. If that block names
/// none, this returns a command that submits the script.
fn save_script(reader: &Reader, script: &Block, next: Option<&Block>) -> Option<Step> {
    let mut words = next.iter().flat_map(|block| block.text.split([' ', '\n', ')']));
    let name = words.find(|word| word.ends_with(".sbatch"));
    reader.write(name.unwrap_or("unnamed.sbatch"), &script.text);
    let command = "hotberth submit unnamed.sbatch".into();
    name.is_none().then_some(Step { command, output: Vec::new() })
}

fn follow(page: &Page) {
    let (mut reader, mut blocks) = (Reader::start(), page.shell_blocks().peekable());
    fixtures::write_common_files(&reader, page);
    let mut setups = fixtures::setups(page);
    while let Some(block) = blocks.next() {
        let steps = match block.is_script() {
            true => Vec::from_iter(save_script(&reader, block, blocks.peek().copied())),
            false => block.steps(),
        };
        for step in steps {
            let due = setups.extract_if(.., |(piece, _)| step.command.contains(*piece));
            due.for_each(|(_, set_up)| set_up(&mut reader));
            if !is_omitted(page, block, &step) {
                let command = fixtures::fill_in(&reader, &step.command);
                assert_shows(&step, &reader.type_in(&command));
            }
        }
    }
    reader.await_jobs();
}

/// Times and counts differ from run to run, so any word with a digit matches any other.
fn without_numbers(text: &str) -> String {
    let words = text.split_whitespace();
    let words = words.map(|word| if word.contains(char::is_numeric) { "0" } else { word });
    Vec::from_iter(words).join(" ")
}

/// Checks the output that a `console` block shows, in which `…` stands for any text.
fn assert_shows(Step { command, output }: &Step, printed: &str) {
    for piece in output.iter().flat_map(|line| line.split('…')) {
        let is_shown = without_numbers(printed).contains(&without_numbers(piece));
        assert!(is_shown, "`{command}` did not print `{piece}`:\n{printed}");
    }
}

fn has_commands_to_run(page: &Page) -> bool {
    page.shell_blocks().any(|block| block.steps().iter().any(|step| !is_omitted(page, block, step)))
}

#[test]
fn every_command_that_is_shown_works() {
    let (wanted, pages) = (std::env::var("MANUAL_PAGE").unwrap_or_default(), Page::all());
    let pages = pages.iter().filter(|page| page.name.contains(&wanted));
    let pages = Vec::from_iter(pages.filter(|page| has_commands_to_run(page)));
    assert!(pages.len() > if wanted.is_empty() { 20 } else { 0 });

    let (queue, failed) = (Mutex::new(pages.into_iter()), Mutex::new(Vec::new()));
    let next = || queue.lock().unwrap().next();
    thread::scope(|scope| {
        for _ in 0..PAGES_AT_ONCE {
            scope.spawn(|| {
                while let Some(page) = next() {
                    // A panic's message names its thread, and the other pages go on.
                    let thread = thread::Builder::new().name(page.name.clone());
                    if thread.spawn_scoped(scope, || follow(page)).unwrap().join().is_err() {
                        failed.lock().unwrap().push(&page.name);
                    }
                }
            });
        }
    });
    let failed = failed.lock().unwrap();
    assert!(
        failed.is_empty(),
        "commands failed in {failed:?}; mend the page, add what it assumes to fixtures.rs, or list \
         in omissions.rs what cannot run here"
    );
}

#[test]
fn no_block_escapes_under_another_language() {
    for page in Page::all() {
        for Block { language, text } in &page.blocks {
            let is_shell = ["bash", "shell", "zsh", "shell-session"].contains(&&**language)
                || (language.is_empty() && text.starts_with("$ "));
            assert!(!is_shell, "{}: mark this as `sh` or `console`:\n{text}", page.name);
        }
    }
}
