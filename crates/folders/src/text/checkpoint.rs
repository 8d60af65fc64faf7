//! A module's safetensors files, from which the weights that a network asks for are read as `f32`.

use std::path::PathBuf;
use std::sync::Arc;

use half::{bf16, f16};
use tenside_core::error::{Result, bail, ensure, error};
use tenside_core::tensor::{DType, Device, Layout, Shape, Storage, Tensor};
use tenside_formats::{Entry, Model, Quoted, in_file};
use tenside_onnx::ReadOptions;

use crate::folder::Folder;

/// transformers prefers the first.
const FILES: [&str; 2] = ["model.safetensors", "model.safetensors.index.json"];
/// Checkpoints that came from TensorFlow have these names.
const OLD_ENDINGS: [(&str, &str); 2] = [
    ("LayerNorm.weight", "LayerNorm.gamma"),
    ("LayerNorm.bias", "LayerNorm.beta"),
];
const PIECE_BYTES: usize = 1 << 20;

pub(super) struct Checkpoint<'a> {
    path: PathBuf,
    /// Its entries are sorted by name, as safetensors lays them out.
    model: Model,
    pub(super) options: &'a ReadOptions<'a>,
}

/// A tensor that is some of the checkpoint's, one after the other, and then zeros.
pub(super) struct Weight {
    /// From [`Checkpoint::find`].
    pub(super) parts: Vec<usize>,
    pub(super) shape: Shape,
}

impl<'a> Checkpoint<'a> {
    pub(super) fn is_in(folder: &Folder) -> bool {
        FILES.iter().any(|name| folder.has(name))
    }

    pub(super) fn open(folder: &Folder<'a>) -> Result<Self> {
        let Some(name) = FILES.iter().find(|name| folder.has(name)) else {
            let path = &folder.path;
            ensure!(
                !folder.names().any(|name| name.starts_with("pytorch_model")),
                Unsupported,
                "{path:?} has only a PyTorch checkpoint, whose pickles could run code and are never \
                 read; load the model in Python and save it again, which writes model.safetensors"
            );
            bail!(FileNotFound, "{path:?} has no model.safetensors");
        };
        let path = folder.path.join(name);
        let mut model = Model::open(folder.root, &path, &[], folder.options.budget)?;
        model.entries.sort_unstable_by(|a, b| a.name.cmp(&b.name));
        Ok(Self {
            path,
            model,
            options: folder.options,
        })
    }

    fn index_of(&self, name: &str) -> Option<usize> {
        let entries = &self.model.entries;
        (entries.binary_search_by(|entry| entry.name.as_str().cmp(name))).ok()
    }

    pub(super) fn has(&self, name: &str) -> bool {
        self.index_of(name).is_some()
    }

    /// Refuses a tensor that is absent, or is not floats of this shape.
    pub(super) fn find(&self, name: &str, shape: &[usize]) -> Result<usize> {
        let old_name =
            |(new, old): &(&str, &str)| Some(format!("{}{old}", name.strip_suffix(new)?));
        let found = (self.index_of(name))
            .or_else(|| self.index_of(&OLD_ENDINGS.iter().find_map(old_name)?));
        let check = || {
            let name = Quoted(name);
            let absent = || {
                error!(
                    InvalidFile,
                    "it has no tensor {name}, which config.json calls for"
                )
            };
            let index = found.ok_or_else(absent)?;
            let entry = &self.model.entries[index];
            ensure!(
                entry.shape[..] == *shape && !entry.column_major,
                InvalidFile,
                "the tensor {name} has the shape {}, but config.json calls for {}",
                entry.shape,
                Shape::new(shape.iter().copied())?
            );
            ensure!(
                matches!(entry.dtype, DType::F32 | DType::F16 | DType::Bf16),
                Unsupported,
                "the tensor {name} is {}, but only f32, f16 and bf16 are supported",
                entry.dtype
            );
            Ok(index)
        };
        in_file(&self.path, check())
    }

    /// Reserves the memory of all of them first, and reads them in the order of the files.
    pub(super) fn read(&self, weights: &[Weight]) -> Result<Vec<Tensor>> {
        let ReadOptions { budget, cpu, .. } = self.options;
        let sizes = weights.iter().map(|own| DType::F32.size_bytes(&own.shape));
        let sizes: Vec<_> = sizes.collect::<Result<_>>()?;
        let reservations = sizes.iter().map(|&size| budget.reserve(size as u64));
        let reservations: Vec<_> = reservations.collect::<Result<_>>()?;
        let mut queue = cpu.queue()?;
        let buffers = sizes.iter().map(|&size| queue.allocate(size));
        let mut buffers: Vec<_> = buffers.collect::<Result<_>>()?;

        let mut reads = Vec::new();
        for (weight, buffer) in weights.iter().zip(&mut buffers) {
            let mut rest = buffer.bytes_mut();
            for &index in &weight.parts {
                let len = DType::F32.bytes_for(self.model.entries[index].shape.count());
                let (part, after) = rest.split_at_mut(len);
                reads.push((index, part));
                rest = after;
            }
            rest.fill(0);
        }
        reads.sort_unstable_by_key(|(index, _)| *index);
        for (index, _) in &reads {
            self.model.entries[*index].prefetch()?;
        }
        for (index, part) in reads {
            in_file(
                &self.path,
                self.read_as_f32(&self.model.entries[index], part),
            )?;
        }
        self.model.check_unchanged()?;

        let stored = weights.iter().zip(buffers).zip(reservations);
        let tensors = stored.map(|((weight, buffer), reservation)| Tensor {
            storage: Arc::new(Storage::new(Device::Cpu, buffer, reservation)),
            dtype: DType::F32,
            layout: Layout::contiguous(weight.shape.clone()),
        });
        Ok(tensors.collect())
    }

    fn read_as_f32(&self, entry: &Entry, output: &mut [u8]) -> Result<()> {
        let cancel = self.options.cancel;
        let widen: fn([u8; 2]) -> f32 = match entry.dtype {
            DType::F16 => |bytes| f16::from_le_bytes(bytes).to_f32(),
            DType::Bf16 => |bytes| bf16::from_le_bytes(bytes).to_f32(),
            _ => return entry.read_into(output, self.options.threads, || cancel.check()),
        };
        entry.read(|elements| {
            output.chunks_mut(PIECE_BYTES).try_for_each(|piece| {
                cancel.check()?;
                let count = piece.len() / size_of::<f32>();
                elements.fill(&mut piece[..2 * count])?;
                // From the end, so that no element is written over before it is read.
                for index in (0..count).rev() {
                    let wide = widen([piece[2 * index], piece[2 * index + 1]]);
                    piece[4 * index..][..4].copy_from_slice(&wide.to_le_bytes());
                }
                Ok(())
            })
        })
    }
}
