//! No circle of imports runs through the modules of any folder. Cargo sees to that between crates.
//!
//! A module may use what its parent defines, as a method's file uses its type.

use std::collections::{BTreeMap, BTreeSet};
use std::fs;
use std::path::Path;

/// A path from the crate's root.
type ItemPath = Vec<String>;

/// What each module of one crate imports from that crate.
type Imports = BTreeMap<ItemPath, Vec<ItemPath>>;

/// The paths in a `use` tree such as `a::{b, c::d}`.
fn paths_in(tree: &str) -> Vec<ItemPath> {
    let mut paths = Vec::new();
    let mut current = ItemPath::new();
    let mut group_starts = vec![0];
    let spaced = ["{", "}", ","]
        .iter()
        .fold(tree.replace("::", " "), |text, mark| {
            text.replace(mark, &format!(" {mark} "))
        });
    for token in spaced.split_whitespace().chain([","]) {
        let start = group_starts[group_starts.len() - 1];
        match token {
            "{" => group_starts.push(current.len()),
            "," | "}" => {
                if current.len() > start {
                    paths.push(current.clone());
                }
                if token == "}" {
                    group_starts.pop();
                }
                current.truncate(group_starts[group_starts.len() - 1]);
            }
            name => current.push(name.into()),
        }
    }
    paths
}

/// What a module's source imports from its own crate, leaving out its tests.
fn imports_of(module: &ItemPath, source: &str) -> Vec<ItemPath> {
    let source = source.split("#[cfg(test)]\nmod tests {").next().unwrap();
    let code = source
        .lines()
        .filter(|line| !line.trim_start().starts_with("//"));
    // An inline module counts as part of its file, which is its `super`.
    let mut is_inline = false;
    let as_of_file = |line: &str| {
        is_inline = (is_inline && line != "}") || (line.starts_with("mod ") && line.ends_with('{'));
        match is_inline {
            true => (line.replace("use super::", "use self::")).replace("self::super::", "super::"),
            false => line.to_owned(),
        }
    };
    let code = code.map(as_of_file).collect::<Vec<_>>().join(" ");
    let trees = code.split(" use ").skip(1).chain(code.strip_prefix("use "));
    // The word is in messages too.
    let is_tree = |text: &&str| {
        let is_allowed = |each: char| each.is_ascii_alphanumeric() || "_:{}, *".contains(each);
        text.contains("::") && text.chars().all(is_allowed)
    };
    let statements = trees.map(|rest| rest.split(';').next().unwrap());
    let paths = statements.filter(is_tree).flat_map(paths_in);
    let from_root = |path: ItemPath| {
        let ups = path.iter().take_while(|name| *name == "super").count();
        match path[0].as_str() {
            "crate" => Some(path[1..].to_vec()),
            "super" => Some([&module[..module.len() - ups], &path[ups..]].concat()),
            "self" => Some([&module[..], &path[1..]].concat()),
            first if source.contains(&format!("mod {first};")) => {
                Some([&module[..], &path[..]].concat())
            }
            _ => None,
        }
    };
    paths.filter_map(from_root).collect()
}

fn read_folder(folder: &Path, parent: &ItemPath, imports: &mut Imports) {
    for entry in fs::read_dir(folder).unwrap() {
        let path = entry.unwrap().path();
        let name = path.file_stem().unwrap().to_str().unwrap();
        let module = match name {
            "main" | "tests" | "testing" => continue,
            "mod" | "lib" => parent.clone(),
            _ => [&parent[..], &[name.into()]].concat(),
        };
        if path.is_dir() {
            read_folder(&path, &module, imports);
        } else if path.extension().is_some_and(|extension| extension == "rs") {
            let found = imports_of(&module, &fs::read_to_string(&path).unwrap());
            imports.insert(module, found);
        }
    }
}

/// The module that defines an item, looking through re-exports.
fn home_of<'a>(mut item: &'a [String], imports: &'a Imports) -> ItemPath {
    let mut visited = BTreeSet::new();
    loop {
        assert!(visited.insert(item), "re-exports go round: {visited:?}");
        let len = (0..=item.len())
            .rfind(|&len| imports.contains_key(&item[..len]))
            .unwrap();
        let module = &item[..len];
        let reexport = imports[module]
            .iter()
            .find(|path| path.last() == item.get(len));
        match reexport {
            Some(path) if path[..] != item[..] => item = path,
            _ => return module.to_vec(),
        }
    }
}

/// The modules that import themselves by way of their siblings.
fn modules_in_circles(imports: &Imports) -> Vec<String> {
    let mut edges: BTreeMap<ItemPath, BTreeSet<ItemPath>> = BTreeMap::new();
    for (module, items) in imports {
        for home in items.iter().map(|item| home_of(item, imports)) {
            if let Some(fork) = module.iter().zip(&home).position(|(a, b)| a != b) {
                let siblings = edges.entry(module[..=fork].to_vec()).or_default();
                siblings.insert(home[..=fork].to_vec());
            }
        }
    }
    let reaches_itself = |start: &&ItemPath| {
        let mut reached = BTreeSet::new();
        let mut unvisited = vec![*start];
        while let Some(module) = unvisited.pop() {
            let next = edges.get(module).into_iter().flatten();
            unvisited.extend(next.filter(|&next| reached.insert(next)));
        }
        reached.contains(start)
    };
    edges
        .keys()
        .filter(reaches_itself)
        .map(|module| module.join("::"))
        .collect()
}

#[test]
fn a_circle_is_found_through_groups_and_reexports() {
    let sources = [
        ("", "mod a; mod b; mod c; pub use a::{First, inner::Deep};"),
        ("a", "use super::b::{self, Second};"),
        ("a inner", "use std::fs;"),
        ("b", "use crate::{Deep, c::Third};"),
        (
            "c",
            "// use crate::a::First;\n#[cfg(test)]\nmod tests { use crate::a::First; }",
        ),
    ];
    let imports = sources.map(|(module, source)| {
        let module: ItemPath = module.split_whitespace().map(String::from).collect();
        let found = imports_of(&module, source);
        (module, found)
    });
    assert_eq!(modules_in_circles(&imports.into()), ["a", "b"]);
}

#[test]
fn no_crate_has_a_circle_of_imports() {
    let root = Path::new(env!("CARGO_MANIFEST_DIR"));
    let inner = fs::read_dir(root.join("crates")).unwrap();
    let mut circles = BTreeMap::new();
    for folder in inner
        .map(|entry| entry.unwrap().path())
        .chain([root.into()])
    {
        let mut imports = Imports::new();
        read_folder(&folder.join("src"), &ItemPath::new(), &mut imports);
        assert!(imports.len() > 5, "{folder:?}");
        circles.insert(folder, modules_in_circles(&imports));
    }
    circles.retain(|_, modules| !modules.is_empty());
    assert!(circles.is_empty(), "{circles:#?}");
}
