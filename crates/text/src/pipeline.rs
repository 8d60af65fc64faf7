//! A loaded tokenizer: its parts, and how they encode a text or a pair.

use std::fmt::{self, Debug, Formatter};
use std::sync::Arc;

use tenside_core::backend::Cancel;
use tenside_core::error::{Result, ensure, error};
use tenside_core::kernel::{EncodeOptions, Padding, PairEncoder, Token, Tokenizer};
use tenside_core::memory::{Budget, HeapUse, Reservation};
use tokenizers::pipeline::Template;

use crate::added_tokens::AddedTokens;
use crate::file::{File, Side, excerpt};
use crate::meter::Meter;
use crate::model::{Model, Tokens};
use crate::pre_tokenizer::Splitter;
use crate::steps::Steps;
use crate::stream::{CHUNK_BYTES, Link, Next, Stop};
use crate::truncation::{Kept, count_needed_in_pair, cut_pair};
use crate::word_marker::WordMarker;
use crate::{MAX_TEXT_BYTES, Settings, catching_panics, decoder};

pub struct Pipeline {
    added_tokens: AddedTokens,
    steps: Steps,
    word_marker: Option<WordMarker>,
    splitter: Splitter,
    model: Model,
    truncates_on_left: bool,
    padding: Padding,
    /// Tests make this small, to cut short texts at every place.
    pub chunk_bytes: usize,
    reservation: Reservation,
    _counted: HeapUse,
}

impl Pipeline {
    pub fn read(
        json: &[u8],
        settings: &Settings,
        budget: &Arc<Budget>,
        cancel: &Cancel,
    ) -> Result<Self> {
        let mut meter = Meter::new(budget, cancel)?;
        let (file, mut config) = File::read(json, &mut meter)?;
        let steps = Steps::read(&file, &mut config, &mut meter)?;
        let word_marker = steps
            .library
            .get_piece_normalizer()
            .map(WordMarker::new)
            .transpose()?;
        let splitter = Splitter::new(steps.library.get_pre_tokenizer())?;
        decoder::bytes_per_byte(steps.library.get_decoder())?;
        let tokens = Tokens::read(&config, &mut meter)?;
        let added_tokens = AddedTokens::read(
            file.added_tokens,
            &steps.normalizers,
            &tokens.trie,
            tokens.vocabulary.len(),
            &mut meter,
        )?;

        let truncates_on_left = Side::read(file.truncation, "truncation")?.is_left("truncation")?;
        let side = Side::read(file.padding, "padding")?;
        let id_of = |token: &str| added_tokens.id_of(token).or(tokens.trie.get(token));
        let pad_id = match &settings.pad_token {
            Some(token) => Some(id_of(token).ok_or_else(|| {
                let token = excerpt(token);
                error!(
                    InvalidFile,
                    "the padding token {token:?} is not in the vocabulary"
                )
            })?),
            None => side
                .pad_id
                .or_else(|| id_of("[PAD]"))
                .or_else(|| id_of("<pad>")),
        };
        let padding = Padding {
            token: Token {
                id: pad_id.unwrap_or(0),
                type_id: side.pad_type_id,
            },
            is_on_left: settings.pads_on_left.unwrap_or(side.is_left("padding")?),
        };
        let model = Model::new(config, tokens, &mut meter)?;
        cancel.check()?;

        let size_bytes = meter.used() as u64;
        drop(meter);
        let mut reservation = budget.reserve(size_bytes)?;
        reservation.set_lasting(true);
        Ok(Self {
            added_tokens,
            steps,
            word_marker,
            splitter,
            model,
            truncates_on_left: settings.truncates_on_left.unwrap_or(truncates_on_left),
            padding,
            chunk_bytes: CHUNK_BYTES,
            reservation,
            _counted: HeapUse::new(size_bytes),
        })
    }

    /// Finds the ids of `text` that may fit in `room`, and counts its ids at least to `counts_to`.
    fn read_ids(
        &self,
        text: &str,
        room: usize,
        counts_to: usize,
        meter: &mut Meter,
    ) -> Result<Kept> {
        ensure!(
            text.len() <= MAX_TEXT_BYTES,
            LimitExceeded,
            "the text has {} bytes, but the limit is {MAX_TEXT_BYTES}",
            text.len()
        );
        let normalizers = &self.steps.normalizers;
        let mut links = Vec::with_capacity(normalizers.len() + 5);
        links.extend(self.added_tokens.stage(false).map(Link::new));
        links.extend(normalizers.iter().map(|step| Link::new(step.stage())));
        links.extend(self.added_tokens.stage(true).map(Link::new));
        links.extend(self.word_marker.map(|marker| Link::new(marker.stage())));
        links.push(Link::new(
            self.splitter.stage(self.steps.library.get_pre_tokenizer()),
        ));
        links.push(self.model.link());

        let mut kept = Kept::new(room, counts_to, self.truncates_on_left);
        let mut next = Next {
            links: &mut links,
            meter,
            kept: &mut kept,
            text_bytes: text.len(),
            chunk_bytes: self.chunk_bytes,
        };
        match next.push(text, true) {
            Ok(()) | Err(Stop::HasEnough) => Ok(kept),
            Err(Stop::Failed(error)) => Err(error),
        }
    }

    /// Counts each text far enough to share the room between them.
    fn read_pair(&self, texts: [&str; 2], room: usize, meter: &mut Meter) -> Result<[Kept; 2]> {
        let is_swapped = texts[0].len() > texts[1].len();
        let short = texts[usize::from(is_swapped)];
        let long = texts[usize::from(!is_swapped)];
        let counts_to = count_needed_in_pair(room);
        let short = self.read_ids(short, room, counts_to, meter)?;
        let long = self.read_ids(long, room, counts_to.min(short.count() + 1), meter)?;
        Ok(if is_swapped {
            [long, short]
        } else {
            [short, long]
        })
    }

    fn template(&self, is_pair: bool) -> &Template {
        let templates = self.steps.library.get_post_processor();
        match is_pair {
            true => templates.pair(),
            false => templates.single(),
        }
    }

    fn special_count(&self, is_pair: bool, options: EncodeOptions) -> usize {
        usize::from(options.adds_special_tokens) * self.template(is_pair).n_special()
    }

    /// How many tokens the texts may have, besides the special ones.
    fn room(&self, is_pair: bool, options: EncodeOptions) -> Result<usize> {
        let special_count = self.special_count(is_pair, options);
        let max_length = options.max_length.unwrap_or(usize::MAX);
        ensure!(
            max_length >= special_count,
            InvalidAttribute,
            "max_length is {max_length}, but this tokenizer adds {special_count} special tokens to {}",
            if is_pair { "a pair" } else { "a text" }
        );
        Ok(max_length - special_count)
    }

    fn encode_with(
        &self,
        text: &str,
        pair: Option<&str>,
        options: EncodeOptions,
        meter: &mut Meter,
    ) -> Result<Vec<Token>> {
        let room = self.room(pair.is_some(), options)?;
        let Some(pair) = pair else {
            let single = self.read_ids(text, room, 0, meter)?;
            return self.assemble([single.cut_to(room), &[]], false, options, meter);
        };
        let both = self.read_pair([text, pair], room, meter)?;
        self.assemble(cut_pair(both.each_ref(), room), true, options, meter)
    }

    /// Puts the special tokens around the ids of a text, or of both texts of a pair.
    fn assemble(
        &self,
        ids: [&[u32]; 2],
        is_pair: bool,
        options: EncodeOptions,
        meter: &mut Meter,
    ) -> Result<Vec<Token>> {
        let template = self.template(is_pair);
        let special_count = self.special_count(is_pair, options);
        let mut tokens = meter.with_capacity(special_count + ids[0].len() + ids[1].len())?;
        let token = |id: u32, type_id: u8| Token {
            id,
            type_id: type_id.into(),
        };
        for (specials, ids, type_id) in [
            (&template.prefix, ids[0], template.a_type_id),
            (&template.infix, ids[1], template.b_type_id.unwrap_or(0)),
            (&template.suffix, &[], 0),
        ] {
            if options.adds_special_tokens {
                tokens.extend(
                    specials
                        .iter()
                        .map(|&(id, type_id)| token(id.id(), type_id)),
                );
            }
            for chunk in ids.chunks(64 << 10) {
                meter.work(chunk.len())?;
                tokens.extend(chunk.iter().map(|&id| token(id, type_id)));
            }
        }
        Ok(tokens)
    }
}

impl Tokenizer for Pipeline {
    fn encode(
        &self,
        text: &str,
        pair: Option<&str>,
        options: EncodeOptions,
        budget: &Arc<Budget>,
        cancel: &Cancel,
    ) -> Result<Vec<Token>> {
        catching_panics(|| self.encode_with(text, pair, options, &mut Meter::new(budget, cancel)?))
    }

    fn pair_with<'a>(
        &'a self,
        shared: &str,
        is_first: bool,
        options: EncodeOptions,
        budget: &'a Arc<Budget>,
        cancel: &'a Cancel,
    ) -> Result<PairEncoder<'a>> {
        let room = self.room(true, options)?;
        let counts_to = count_needed_in_pair(room);
        let mut pays_for_shared = Meter::new(budget, cancel)?;
        let shared =
            catching_panics(|| self.read_ids(shared, room, counts_to, &mut pays_for_shared))?;
        let counts_to = counts_to.min(shared.count() + 1);
        Ok(Box::new(move |other| {
            let _held = &pays_for_shared;
            let mut meter = Meter::new(budget, cancel)?;
            let other = catching_panics(|| self.read_ids(other, room, counts_to, &mut meter))?;
            let both = match is_first {
                true => [&shared, &other],
                false => [&other, &shared],
            };
            self.assemble(cut_pair(both, room), true, options, &mut meter)
        }))
    }

    fn decode(
        &self,
        ids: &[u32],
        keeps_special_tokens: bool,
        budget: &Arc<Budget>,
        cancel: &Cancel,
    ) -> Result<String> {
        ensure!(
            ids.len() <= decoder::MAX_IDS,
            LimitExceeded,
            "there are {} ids to decode as one text, but the limit is {}",
            ids.len(),
            decoder::MAX_IDS
        );
        let mut meter = Meter::new(budget, cancel)?;
        let mut tokens = meter.with_capacity(ids.len())?;
        for &id in ids {
            match self.added_tokens.get(id) {
                Some(added) if added.is_special && !keeps_special_tokens => {}
                Some(added) => tokens.push(&*added.text),
                None => tokens.push(self.model.vocabulary.get(id).ok_or_else(|| {
                    error!(
                        IndexOutOfRange,
                        "the id {id} is not in the tokenizer's vocabulary"
                    )
                })?),
            }
        }
        catching_panics(|| decoder::decode(self.steps.library.get_decoder(), &tokens, &mut meter))
    }

    fn padding(&self) -> Padding {
        self.padding
    }

    fn size_bytes(&self) -> u64 {
        self.reservation.bytes()
    }
}

impl Debug for Pipeline {
    fn fmt(&self, formatter: &mut Formatter) -> fmt::Result {
        write!(
            formatter,
            "Tokenizer({} tokens)",
            self.model.vocabulary.len()
        )
    }
}
