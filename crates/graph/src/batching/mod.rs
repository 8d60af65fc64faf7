//! Runs several calls of one program together, so that its weights are read once. On the CPU each
//! call gets the bits that it would get alone. A call in a batch is a *member*.
//!
//! There are two ways. Calls with equal shapes are *stacked*: each kernel of a lone call gains an axis
//! for the members, or else runs once for each. Calls of a text model have their texts joined for the
//! network, and each then runs the rest of the program by itself.
//!
//! Neither way lets a member's elements reach another's results, whatever the program does with its
//! own rows. Even so, a program batches only if `rows` finds that it keeps its rows apart.

mod class;
mod outline;
mod probe;
mod rows;
mod share;
mod stack;
mod stacked;
mod texts;

#[cfg(test)]
mod tests;

use std::hash::BuildHasher;
use std::sync::{Arc, OnceLock};

use parking_lot::Mutex;
use quick_cache::unsync::Cache;
use tenside_core::backend::{Backends, Cancel};
use tenside_core::error::{Reason, Result, ensure, error};
use tenside_core::memory::Budget;
use tenside_core::tensor::Device;

pub use self::class::Class;
use self::class::Types;
use self::outline::Outline;
pub use self::share::Share;
pub use self::stacked::{Stacked, StackedOutputs};
pub use self::texts::Texts;
use crate::allowance::Allowance;
use crate::cache::Retained;
use crate::lower::Argument;
use crate::program::Program;

/// The most calls in a batch.
const MAX_MEMBERS: usize = 64;
/// A call that would take more of a batch than this runs alone.
const MAX_LOAD: f64 = 0.5;
/// For how many sets of dtypes and shapes a program keeps its verdict.
const MAX_VERDICTS: usize = 256;
/// What a verdict takes besides its types and its method.
const VERDICT_BYTES: usize = 1024;

/// A call of a stored program, whose own calls have been inlined.
#[derive(Clone, Copy)]
pub struct Candidate<'a> {
    pub program: &'a Program,
    /// Pays for what is cached.
    pub owner: &'a Arc<Budget>,
    /// One for each of the program's inputs.
    pub arguments: &'a [Argument],
    pub device: Device,
    /// The indices of the outputs that it wants.
    pub outputs: &'a [usize],
    /// Whether the program accepts results that depend on the batch, as a GPU's do.
    pub allows_gpu: bool,
}

/// What proving and planning work with.
#[derive(Clone, Copy)]
pub struct Resources<'a> {
    pub backends: &'a dyn Backends,
    pub budget: &'a Arc<Budget>,
    pub cancel: &'a Cancel,
}

impl Resources<'_> {
    fn allowance(&self) -> Allowance {
        Allowance::new(self.budget.clone(), 0)
    }
}

/// How calls of one class run together.
pub enum Method {
    Stacked(Stacked),
    Texts(Texts),
}

impl Method {
    /// The part of a batch's budget that a call takes.
    pub fn load(&self, class: &Class, arguments: &[Argument]) -> f64 {
        let load = match self {
            Self::Stacked(stacked) => stacked.load,
            Self::Texts(texts) => texts.network.load(arguments, class.shared_bytes()),
        };
        load.max(1.0 / MAX_MEMBERS as f64)
    }

    /// The memory that a call takes alone, as far as that is known before it runs.
    pub fn lone_bytes(&self) -> u64 {
        match self {
            Self::Stacked(stacked) => stacked.lone_bytes,
            Self::Texts(_) => 0,
        }
    }

    fn size_bytes(&self) -> usize {
        match self {
            Self::Stacked(_) => 0,
            Self::Texts(texts) => texts.size_bytes(),
        }
    }
}

struct Verdict {
    types: Types,
    /// `None` if such calls run alone.
    method: Option<Arc<Method>>,
}

/// By the hashes of their types.
type Verdicts = Cache<u64, Retained<Verdict>>;

/// What has been found out about a program.
struct Findings {
    outline: Result<Outline>,
    verdicts: OnceLock<Box<Mutex<Verdicts>>>,
}

impl Findings {
    fn hash_of(types: &Types) -> u64 {
        foldhash::quality::FixedState::default().hash_one(types)
    }
}

impl<'a> Candidate<'a> {
    fn findings(&self) -> &'a Findings {
        let findings = self.program.batching.get_or_init(|| {
            Box::new(Findings {
                outline: Outline::of(self.program.graph()),
                verdicts: OnceLock::new(),
            })
        });
        findings.downcast_ref().expect("nothing else fills it")
    }

    fn outline(&self) -> &'a Result<Outline> {
        &self.findings().outline
    }

    /// Calls of one program may share a batch only if their classes are equal. It is quick, and gives
    /// `None` for most calls that cannot batch.
    pub fn class(&self) -> Option<Class> {
        let outline = self.outline().as_ref().ok()?;
        let is_allowed = match self.uses_gpu() {
            true => self.allows_gpu,
            false => outline.has_packed_weights,
        };
        is_allowed.then(|| self.full_class())?
    }

    /// As [`Self::class`], even where batching could not pay.
    fn full_class(&self) -> Option<Class> {
        Class::of(self, self.outline().as_ref().ok()?)
    }

    fn uses_gpu(&self) -> bool {
        let mut devices = self.program.target_devices().iter().chain([&self.device]);
        devices.any(|&device| device != Device::Cpu)
    }

    /// What [`Self::method`] gave for such a call, unless that has been forgotten.
    pub fn known_method(&self, class: &Class) -> Option<Option<Arc<Method>>> {
        let verdicts = self.findings().verdicts.get()?;
        let hash = Findings::hash_of(&class.types);
        let verdict = verdicts.lock().get(&hash)?.get()?;
        (verdict.types == class.types).then(|| verdict.method.clone())
    }

    /// Works out how calls of its class run together, if they do, and remembers that.
    pub fn method(&self, resources: Resources) -> Option<Arc<Method>> {
        let types = self.class()?.types;
        let method = match self.prove(resources) {
            Ok(method) => Some(Arc::new(method)),
            Err(error) if is_about_the_moment(error.reason) => return None,
            Err(_) => None,
        };
        let hash = Findings::hash_of(&types);
        let of_method = method.as_deref().map_or(0, Method::size_bytes);
        let bytes = VERDICT_BYTES + types.size_bytes() + of_method;
        let verdict = Verdict {
            types,
            method: method.clone(),
        };
        let retained = Retained::new(Arc::new(verdict), bytes, self.owner)?;
        let new_cache = || Box::new(Mutex::new(Cache::new(MAX_VERDICTS)));
        let verdicts = self.findings().verdicts.get_or_init(new_cache);
        verdicts.lock().insert(hash, retained);
        method
    }

    /// The error says what keeps such calls from batching.
    fn prove(&self, resources: Resources) -> Result<Method> {
        let outline = self.outline().as_ref().map_err(Clone::clone)?;
        ensure!(
            self.allows_gpu || !self.uses_gpu(),
            Unsupported,
            "on a GPU a batch can change how results are rounded, so a program must be stored with `batch_on_gpu`"
        );
        match outline.network {
            Some(_) => Texts::prove(self, &outline.row_axes, resources).map(Method::Texts),
            None => Stacked::prove(self, outline, resources).map(Method::Stacked),
        }
    }

    /// Says what keeps calls with one row from batching, if anything does. The parameters' arguments
    /// are ignored, and made up from their declared types.
    pub fn obstacle(&self, resources: Resources) -> Result<Option<String>> {
        let outline = match self.outline() {
            Ok(outline) => outline,
            Err(obstacle) => return Ok(Some(obstacle.message.clone())),
        };
        let mut obstacle = None;
        for len in outline::SAMPLE_LENS {
            let proven = outline.samples(self.arguments, len).and_then(|samples| {
                let arguments = &samples[..];
                Candidate { arguments, ..*self }.prove(resources)
            });
            match proven {
                Ok(_) => return Ok(None),
                Err(error) if is_about_the_moment(error.reason) => return Err(error),
                // Any other reason may only mean that the sample does not suit the program.
                Err(error) if error.reason == Reason::Unsupported => {
                    if !matches!(obstacle, Some((_, true))) {
                        obstacle = Some((error.message, true));
                    }
                }
                Err(error) => drop(obstacle.get_or_insert((error.message, false))),
            }
            if !outline.has_other_free_axes() {
                break;
            }
        }
        Ok(obstacle.map(|(message, _)| message))
    }
}

/// Any member can stand for the others in what they share. This makes sure of it, since a mistake
/// would give one caller's arguments to another.
fn first_of_one_class<'m, 'a>(members: &'m [Candidate<'a>]) -> Result<&'m Candidate<'a>> {
    let first = members.first();
    let class = first.and_then(Candidate::full_class);
    let is_alike = |other: &Candidate| {
        first.is_some_and(|first| std::ptr::eq(first.program, other.program))
            && other.full_class() == class
    };
    let first = first.filter(|_| class.is_some() && members.iter().all(is_alike));
    first.ok_or_else(|| error!(Internal, "the members of a batch differ"))
}

/// Whether the same proof may succeed at another time.
fn is_about_the_moment(reason: Reason) -> bool {
    matches!(
        reason,
        Reason::MemoryLimit | Reason::Overloaded | Reason::Cancelled | Reason::RunTimeLimit
    )
}
