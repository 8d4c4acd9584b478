//! The manual's links lead somewhere.

use super::page::Page;
use crate::support::repository;

fn links(page: &Page) -> impl Iterator<Item = &str> {
    let after_labels = page.prose.iter().flat_map(|line| line.split("](").skip(1));
    after_labels.filter_map(|rest| Some(rest.split_once(')')?.0))
}

/// Headings get their anchors as on GitHub.
fn has_anchor(page: &Page, anchor: &str) -> bool {
    page.prose.iter().filter(|line| line.starts_with('#')).any(|heading| {
        let title = heading.trim_start_matches('#').trim().to_lowercase().replace(' ', "-");
        title.replace(|c: char| !c.is_alphanumeric() && !"-_".contains(c), "") == anchor
    })
}

#[test]
fn every_link_leads_to_a_file_and_to_a_heading_in_it() {
    let (mut checked, mut broken) = (0, Vec::new());
    for page in Page::all() {
        let directory = page.name.trim_end_matches(|c| c != '/');
        for link in links(&page).filter(|link| !link.contains("://")) {
            let (file, anchor) = link.split_once('#').unwrap_or((link, ""));
            let target = if file.is_empty() { &page.name } else { &format!("{directory}{file}") };
            if !repository(target).exists()
                || !(anchor.is_empty() || has_anchor(&Page::read(target), anchor))
            {
                broken.push(format!("{}: {link}", page.name));
            }
            checked += 1;
        }
    }
    assert!(checked > 200 && broken.is_empty(), "of {checked} links:\n{}", broken.join("\n"));
}
