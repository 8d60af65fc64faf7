//! Several files in one input.

/// `seeds.py` joins files with the same bytes.
const SEPARATOR: &[u8] = b"<next>";

/// At least one file, and up to `most`.
pub fn files_of(mut bytes: &[u8], most: usize) -> Vec<&[u8]> {
    let mut files = Vec::new();
    while files.len() + 1 < most
        && let Some(end) = (0..bytes.len()).find(|&at| bytes[at..].starts_with(SEPARATOR))
    {
        files.push(&bytes[..end]);
        bytes = &bytes[end + SEPARATOR.len()..];
    }
    files.push(bytes);
    files
}

/// Each file's first line is its name.
pub fn named_files_of(bytes: &[u8], most: usize) -> Vec<(&str, &[u8])> {
    files_of(bytes, most)
        .into_iter()
        .filter_map(named)
        .collect()
}

fn named(file: &[u8]) -> Option<(&str, &[u8])> {
    let end = file.iter().position(|&byte| byte == b'\n')?;
    Some((str::from_utf8(&file[..end]).ok()?, &file[end + 1..]))
}
