//! Reads a page of the manual.

use std::fs;
use std::path::PathBuf;
use std::process::Command;

use crate::support::repository;

pub struct Page {
    /// Its path in the repository.
    pub name: String,
    /// The lines outside fenced blocks.
    pub prose: Vec<String>,
    pub blocks: Vec<Block>,
}

pub struct Block {
    pub language: String,
    pub text: String,
}

/// A command, and the lines that the page shows as its output.
pub struct Step {
    pub command: String,
    pub output: Vec<String>,
}

impl Page {
    pub fn all() -> Vec<Self> {
        let files = repository("docs").read_dir().unwrap().map(|entry| entry.unwrap().file_name());
        let names = files.map(|file| format!("docs/{}", file.display()));
        let mut names = Vec::from_iter(names.filter(|name| name.ends_with(".md")));
        names.extend(["README.md", "CHANGELOG.md"].map(String::from));
        names.sort();
        names.iter().map(|name| Self::read(name)).collect()
    }

    pub fn read(name: &str) -> Self {
        let mut page = Self { name: name.into(), prose: Vec::new(), blocks: Vec::new() };
        let mut open = None;
        for line in fs::read_to_string(page.path()).unwrap().lines() {
            match (line.trim_start().strip_prefix("```"), &mut open) {
                (Some(language), None) => {
                    open = Some(Block { language: language.into(), text: String::new() });
                }
                (Some(_), Some(_)) => page.blocks.extend(open.take()),
                (None, None) => page.prose.push(line.into()),
                (None, Some(block)) => block.text += &format!("{line}\n"),
            }
        }
        assert!(open.is_none(), "{name} ends within a block");
        page
    }

    pub fn path(&self) -> PathBuf {
        repository(&self.name)
    }

    pub fn shell_blocks(&self) -> impl Iterator<Item = &Block> {
        self.blocks.iter().filter(|block| ["sh", "console"].contains(&&*block.language))
    }
}

impl Block {
    /// Whether it is a file to save, as opposed to commands to type.
    pub fn is_script(&self) -> bool {
        self.text.starts_with("#!")
    }

    /// In a `console` block, `$ ` starts a command and the other lines are output.
    pub fn steps(&self) -> Vec<Step> {
        let prompt = if self.language == "console" { "$ " } else { "" };
        let (mut steps, mut lines) = (Vec::<Step>::new(), self.text.lines().map(str::trim_start));
        while let Some(line) = lines.next() {
            let Some(command) = line.strip_prefix(prompt) else {
                let step = steps.last_mut().expect("a `console` block begins with `$ `");
                step.output.push(line.into());
                continue;
            };
            if command.is_empty() || command.starts_with('#') {
                continue;
            }
            let mut command = command.to_owned();
            while !is_complete(&command) {
                let next = lines.next().unwrap_or_else(|| panic!("bash cannot parse `{command}`"));
                command += &format!("\n{next}");
            }
            steps.push(Step { command, output: Vec::new() });
        }
        steps
    }
}

/// Asks bash, which also knows where a pipeline, a quotation or a loop ends.
fn is_complete(command: &str) -> bool {
    let parsed = Command::new("bash").args(["-n", "-c", command]).env_remove("LC_ALL").output();
    !command.ends_with('\\') && parsed.unwrap().stderr.is_empty()
}
