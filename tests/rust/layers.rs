//! A layer imports only from those that `lib.rs` lists after it.

use std::fs;
use std::path::Path;

fn source_of(path: &Path) -> String {
    if path.is_file() {
        return fs::read_to_string(path).unwrap();
    }
    let entries = fs::read_dir(path).unwrap();
    entries
        .map(|entry| source_of(&entry.unwrap().path()))
        .collect()
}

/// The first word of every path that starts at the crate's root, those in braces included.
fn imports(source: &str) -> Vec<&str> {
    let paths = source.split("crate::").skip(1);
    paths
        .flat_map(|path| match path.strip_prefix('{') {
            Some(group) => group[..group.find(';').unwrap()].split(',').collect(),
            None => vec![path],
        })
        .filter_map(|path| {
            let is_boundary = |character: char| !character.is_alphanumeric() && character != '_';
            path.trim_start().split(is_boundary).next()
        })
        .collect()
}

#[test]
fn imports_are_found_alone_and_in_groups() {
    let source = "use crate::tensor::Shape; use crate::{client,\n server::Config};";
    assert_eq!(imports(source), ["tensor", "client", "server"]);
}

#[test]
fn no_layer_imports_from_one_above_it() {
    let src = Path::new(env!("CARGO_MANIFEST_DIR")).join("src");
    let root = source_of(&src.join("lib.rs"));
    let layers: Vec<_> = root
        .lines()
        .filter_map(|line| line.trim_start_matches("pub ").strip_prefix("mod "))
        .map(|name| name.trim_end_matches(';'))
        .collect();
    assert_eq!(layers.len() + 2, fs::read_dir(&src).unwrap().count());
    for (depth, layer) in layers.iter().enumerate() {
        let folder = Some(src.join(layer)).filter(|path| path.is_dir());
        let source = source_of(&folder.unwrap_or(src.join(format!("{layer}.rs"))));
        for import in imports(&source) {
            assert!(
                !layers[..depth].contains(&import),
                "{layer} imports from {import}"
            );
        }
    }
}
