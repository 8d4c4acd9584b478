//! The reference keeps up with what it describes.

use std::fs;

use crate::support::repository;

#[test]
fn the_interface_reference_names_every_function_event_action_and_violation() {
    let reference = fs::read_to_string(repository("docs/interface.md")).unwrap();
    let (mut names, mut is_listing) = (Vec::new(), false);
    for file in repository("wit").read_dir().unwrap() {
        for line in fs::read_to_string(file.unwrap().path()).unwrap().lines().map(str::trim) {
            is_listing &= line != "}";
            if !line.starts_with("//") && (is_listing || line.contains(": func(")) {
                names.extend(line.split(['(', ',', ':']).next().map(String::from));
            }
            is_listing |=
                ["variant event {", "variant action {", "enum violation {"].contains(&line);
        }
    }
    assert!(names.len() > 50);
    names.retain(|name| {
        !reference.contains(&format!("`{name}`")) && !reference.contains(&format!("`{name}("))
    });
    assert_eq!(names, [""; 0]);
}
