//! Links a shader from the declarations that its entry point needs. WGSL has no generics, so the
//! files in `kernels` have holes:
//!
//! | hole | is filled with |
//! |---|---|
//! | `{N}`, `{F}`, `{I}` in a declaration's name | each compute type, each float, each integer |
//! | `{V}`, `{P}` at the start of its name | the name of a view, or of a number |
//! | any other | what the launch, or that view or number, defines |
//!
//! A more specific declaration replaces a more generic one of the same name. Between equals, the
//! later one wins. `p.count` is short for `p_count()`. A declaration starts in a line's first
//! column, and continues in indented lines.

use std::collections::{HashMap, HashSet};

/// Each hole and the types that fill it, the most generic first.
const TYPES: [(&str, &[&str]); 4] = [
    ("{N}", &["f32", "f64", "i64", "u64"]),
    ("{F}", &["f32", "f64"]),
    ("{I}", &["i64", "u64"]),
    ("", &[""]),
];

/// Declarations by their names.
pub(super) struct Library(HashMap<String, String>);

/// A view or a number, for which declarations that start with `{mark}` are made.
pub(super) struct Scope {
    pub(super) mark: &'static str,
    pub(super) name: String,
    pub(super) defines: Vec<(&'static str, String)>,
}

fn is_in_name(character: char) -> bool {
    character.is_ascii_alphanumeric() || character == '_'
}

fn name_of(declaration: &str) -> &str {
    let head = declaration.lines().next().unwrap_or_default();
    let split = head
        .split_once("fn ")
        .or_else(|| match head.contains("var<") {
            true => head.split_once("> "),
            false => head.split_once(' '),
        });
    let rest = split.map_or(head, |(_, rest)| rest);
    let is_end = |character| !is_in_name(character) && !matches!(character, '{' | '}');
    rest.split(is_end).next().unwrap_or_default()
}

impl Library {
    pub(super) fn parse(text: &str) -> Self {
        let mut declarations: Vec<String> = Vec::new();
        let is_code = |line: &&str| !line.is_empty() && !line.trim_start().starts_with("//");
        for line in text.lines().filter(is_code) {
            match declarations.last_mut() {
                Some(open) if line.starts_with([' ', '}', ')']) => open.extend([line, "\n"]),
                _ => declarations.push(format!("{line}\n")),
            }
        }
        let width = |name: &str| TYPES.iter().position(|(hole, _)| name.contains(hole));
        declarations.sort_by_cached_key(|declaration| width(name_of(declaration)));
        let mut library = HashMap::new();
        for declaration in &declarations {
            let (hole, types) = TYPES[width(name_of(declaration)).expect("the last hole is empty")];
            for filled in types.iter().map(|each| declaration.replace(hole, each)) {
                library.insert(name_of(&filled).to_owned(), filled);
            }
        }
        Self(library)
    }
}

fn fill(text: &str, defines: &[(&str, String)]) -> String {
    let fill =
        |text: String, (name, value): &(&str, String)| text.replace(&format!("{{{name}}}"), value);
    defines.iter().fold(text.to_owned(), fill)
}

/// `main` and all that it needs. The first library that has a declaration gives it.
pub(super) fn link(libraries: &[&Library], defines: &[(&str, String)], scopes: &[Scope]) -> String {
    let declared = |name: &str| libraries.iter().find_map(|library| library.0.get(name));
    let find = |name: &str| {
        let scoped = |scope: &Scope| {
            let mark = format!("{{{}}}", scope.mark);
            let text = declared(&(mark.clone() + name.strip_prefix(&scope.name)?))?;
            Some(fill(&text.replace(&mark, &scope.name), &scope.defines))
        };
        let text = declared(name)
            .cloned()
            .or_else(|| scopes.iter().find_map(scoped));
        text.map(|text| fill(&text, defines))
    };
    let mut shader = String::new();
    let mut seen = HashSet::from(["main".to_owned()]);
    let mut wanted = Vec::from_iter(find("main"));
    while let Some(declaration) = wanted.pop() {
        let mut rest = declaration.as_str();
        while let Some(start) = rest.find(is_in_name) {
            shader += &rest[..start];
            let is_field = shader.ends_with('.');
            let mut name = next_name(&mut rest, start).to_owned();
            let is_number = name == "p" && rest.starts_with('.');
            if is_number {
                name = format!("p_{}", next_name(&mut rest, 1));
            }
            shader.extend([name.as_str(), if is_number { "()" } else { "" }]);
            // A local variable may have a function's name.
            let is_called = is_number || rest.starts_with('(');
            if !is_field && !seen.contains(&name) {
                let found = find(&name).filter(|text| is_called || !text.starts_with("fn "));
                if let Some(declaration) = found {
                    seen.insert(name);
                    wanted.push(declaration);
                }
            }
        }
        shader += rest;
    }
    shader
}

/// Returns the name that begins at `start`, and advances the text past it.
fn next_name<'a>(text: &mut &'a str, start: usize) -> &'a str {
    let rest = &text[start..];
    let name;
    (name, *text) = rest.split_at(rest.find(|c| !is_in_name(c)).unwrap_or(rest.len()));
    name
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_shader_has_the_narrowest_form_of_what_it_needs_and_nothing_else() {
        let library = Library::parse(
            "fn twice_f32(x: f32) -> f32 { return x * 2; }\n\
             fn twice_{N}(x: {N}) -> {N} { return x + x; }\n\
             fn unused() {}\n\
             // A comment.\n\
             fn {P}() -> u32 { return {NUMBER}; }\n\
             fn main() {\n    let unused = twice_{T}(p.count) + twice_f32(1);\n}\n",
        );
        let scope = Scope {
            mark: "P",
            name: "p_count".into(),
            defines: vec![("NUMBER", "7u".into())],
        };
        assert_eq!(
            link(&[&library], &[("T", "i64".into())], &[scope]),
            "fn main() {\n    let unused = twice_i64(p_count()) + twice_f32(1);\n}\n\
             fn twice_f32(x: f32) -> f32 { return x * 2; }\n\
             fn p_count() -> u32 { return 7u; }\n\
             fn twice_i64(x: i64) -> i64 { return x + x; }\n"
        );
    }
}
