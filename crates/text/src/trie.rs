//! Finds the tokens that a text starts with.

use tenside_core::error::Result;

use crate::meter::Meter;
use crate::vocabulary::Vocabulary;

const NO_ID: u32 = u32::MAX;

/// The nodes are numbered level by level, so that a node's children are neighbours.
pub struct Trie {
    /// The byte that leads to each node.
    labels: Vec<u8>,
    /// There is one more than there are labels, to end the last node's children.
    nodes: Vec<Node>,
    has_repeats: bool,
}

#[derive(Clone, Copy)]
struct Node {
    first_child: u32,
    id: u32,
}

/// The node that some bytes lead to.
#[derive(Clone, Copy)]
pub struct Prefix(usize);

impl Prefix {
    pub const EMPTY: Self = Self(0);
}

impl Trie {
    /// A token that is listed twice has its higher id.
    pub fn new(vocabulary: &Vocabulary, meter: &mut Meter) -> Result<Self> {
        let mut tokens: Vec<(&[u8], u32)> = meter.with_capacity(vocabulary.len())?;
        tokens.extend(vocabulary.iter().map(|(token, id)| (token.as_bytes(), id)));
        tokens.sort_unstable();
        let mut node_count = 1;
        let mut previous: &[u8] = &[];
        for &(token, _) in &tokens {
            let shared = token.iter().zip(previous).take_while(|(a, b)| a == b);
            node_count += token.len() - shared.count();
            previous = token;
        }

        let mut labels = meter.with_capacity(node_count)?;
        let mut nodes: Vec<Node> = meter.with_capacity(node_count + 1)?;
        let mut has_repeats = false;
        // The tokens under each node of one level, and of the next.
        let mut level: Vec<&[(&[u8], u32)]> = meter.with_capacity(tokens.len() + 1)?;
        let mut below = meter.with_capacity(tokens.len() + 1)?;
        labels.push(0);
        level.push(&tokens);
        let mut depth = 0;
        while !level.is_empty() {
            for under in level.drain(..) {
                meter.work(under.len())?;
                let ending = under.iter().take_while(|(token, _)| token.len() == depth);
                let (ending, longer) = under.split_at(ending.count());
                has_repeats |= ending.len() > 1;
                nodes.push(Node {
                    first_child: labels.len() as u32,
                    id: ending.last().map_or(NO_ID, |&(_, id)| id),
                });
                for child in longer.chunk_by(|(a, _), (b, _)| a[depth] == b[depth]) {
                    labels.push(child[0].0[depth]);
                    below.push(child);
                }
            }
            std::mem::swap(&mut level, &mut below);
            depth += 1;
        }
        nodes.push(Node {
            first_child: labels.len() as u32,
            id: NO_ID,
        });
        let level_bytes = level.capacity() * size_of::<&[u8]>();
        meter.release(size_of_val(tokens.as_slice()) + 2 * level_bytes);
        Ok(Self {
            labels,
            nodes,
            has_repeats,
        })
    }

    pub fn has_repeats(&self) -> bool {
        self.has_repeats
    }

    pub fn size_bytes(&self) -> usize {
        self.labels.len() + size_of_val(self.nodes.as_slice())
    }

    #[inline]
    fn child(&self, Prefix(node): Prefix, byte: u8) -> Option<Prefix> {
        let start = self.nodes[node].first_child as usize;
        let end = self.nodes[node + 1].first_child as usize;
        let index = self.labels[start..end].binary_search(&byte).ok()?;
        Some(Prefix(start + index))
    }

    pub fn prefix(&self, text: &str) -> Option<Prefix> {
        (text.bytes()).try_fold(Prefix::EMPTY, |node, byte| self.child(node, byte))
    }

    pub fn get(&self, token: &str) -> Option<u32> {
        Some(self.nodes[self.prefix(token)?.0].id).filter(|&id| id != NO_ID)
    }

    /// Calls `found` with each length of `text` that makes a token after `prefix`, and with that
    /// token's id, shortest first. Returns how many bytes it read.
    #[inline]
    pub fn search(&self, prefix: Prefix, text: &str, mut found: impl FnMut(usize, u32)) -> usize {
        let mut node = prefix;
        for (index, byte) in text.bytes().enumerate() {
            match self.child(node, byte) {
                Some(child) => node = child,
                None => return index + 1,
            }
            let id = self.nodes[node.0].id;
            if id != NO_ID {
                found(index + 1, id);
            }
        }
        text.len()
    }
}
