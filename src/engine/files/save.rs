//! Save: writes tensors to a file in a volume, a piece at a time.

use std::collections::BTreeMap;
use std::path::PathBuf;
use std::sync::Arc;

use bytes::Bytes;
use tenside_core::error::{Result, ensure, error};
use tenside_core::tensor::Tensor;
use tenside_formats::{Charge, Item, Outline, Quoted, Replacement, file_error, shape_heap_bytes};
use tenside_graph::{Form, check_rows};
use tokio::sync::mpsc;

use crate::engine::Call;
use crate::proto::{SaveRequest, SaveResponse};

const PIECE_BYTES: usize = 1 << 20;
const QUEUED_PIECES: usize = 2;
/// Beside the queue, one piece is being extracted and one written.
const MAX_LIVE_PIECES: usize = QUEUED_PIECES + 2;

impl Call {
    pub(crate) async fn save(&self, request: SaveRequest) -> Result<SaveResponse> {
        self.scope.caller.check_may_write("Save")?;
        let volume = self.engine.volumes.find(&request.volume)?;
        volume.check_writable(&request.volume)?;
        self.catch_up_if_unmet(&request.if_version).await?;
        // The server's budget is charged, so that a session at its memory limit can still be saved.
        let mut charge = Charge::new(&self.engine.arena.budget);
        let chosen = self.tensors_to_save(&request, &mut charge)?;
        let (names, tensors): (Vec<_>, Vec<_>) = chosen.into_iter().unzip();
        let describe = |(name, tensor): (String, &Tensor)| {
            check_rows(tensor.dtype, &tensor.layout)
                .map_err(|error| error.context(Quoted(&name)))?;
            Ok(Item {
                name,
                dtype: tensor.dtype,
                shape: tensor.layout.shape().clone(),
            })
        };
        let mut items = Vec::with_capacity(tensors.len());
        for pair in names.into_iter().zip(&tensors) {
            items.push(describe(pair)?);
        }
        let path = PathBuf::from(&request.path);
        let Outline {
            header,
            parts,
            mut charge,
        } = Outline::new(&path, &items, &request.metadata, charge)?;
        let largest = tensors.iter().map(Tensor::size_bytes).max().unwrap_or(0);
        charge.add(MAX_LIVE_PIECES * largest.min(PIECE_BYTES))?;
        // Either this call or the writer's thread may outlast the other.
        let charge = Arc::new(charge);
        let writers_charge = charge.clone();

        // `None` marks the end of the file. If the channel closes without it, the file is
        // discarded.
        let (pieces, mut receiver) = mpsc::channel::<Option<Bytes>>(QUEUED_PIECES);
        let write = self.blocking(move |_| {
            let _charge = writers_charge;
            let folder = volume.folder_to_write(path.parent().unwrap_or(&path))?;
            let mut file = Replacement::new(&folder).map_err(file_error)?;
            while let Some(piece) = receiver
                .blocking_recv()
                .ok_or_else(|| error!(Cancelled, "the save was abandoned"))?
            {
                file.append(&piece).map_err(file_error)?;
            }
            file.commit(path.file_name().unwrap_or_default())
                .map_err(file_error)
        });
        let write = async {
            write
                .await
                .map_err(|error| error.context(format!("{:?}", request.path)))
        };
        let (size_bytes, ()) =
            tokio::try_join!(write, self.send_pieces(header, parts, &tensors, pieces))?;
        Ok(SaveResponse { size_bytes })
    }

    /// The tensors that the request selects, keyed by their names in the file.
    fn tensors_to_save(
        &self,
        request: &SaveRequest,
        charge: &mut Charge,
    ) -> Result<BTreeMap<String, Tensor>> {
        self.scope.read(&request.if_version, |names| {
            let mut tensors = BTreeMap::new();
            if let Some(prefix) = &request.prefix {
                for (name, binding) in names.under(prefix) {
                    // Programs under the prefix are skipped.
                    if let Ok(tensor) = binding.tensor(name) {
                        add_tensor(&mut tensors, &name[prefix.len()..], tensor, charge)?;
                    }
                }
                ensure!(
                    !tensors.is_empty(),
                    NameNotFound,
                    "no tensor's name starts with {prefix:?}"
                );
            }
            for (key, name) in &request.tensors {
                add_tensor(&mut tensors, key, names.find(name)?.tensor(name)?, charge)?;
            }
            ensure!(
                !tensors.is_empty(),
                InvalidRequest,
                "give `tensors` or a `prefix` to save"
            );
            Ok(tensors)
        })
    }

    /// Sends the file's bytes to the writer. If the writer has failed this returns `Ok`, because
    /// the writer reports its own error.
    async fn send_pieces(
        &self,
        header: Vec<u8>,
        parts: Vec<(usize, usize)>,
        tensors: &[Tensor],
        pieces: mpsc::Sender<Option<Bytes>>,
    ) -> Result<()> {
        let send = async |piece| pieces.send(piece).await.is_ok();
        send(Some(header.into())).await;
        for (index, padding) in parts {
            let tensor = &tensors[index];
            let size = tensor.size_bytes();
            for start in (0..size).step_by(PIECE_BYTES) {
                let piece = self
                    .extract(tensor, start..size.min(start + PIECE_BYTES), Form::Bytes)
                    .await?;
                if !send(Some(piece.data)).await {
                    return Ok(());
                }
            }
            send(Some(vec![0; padding].into())).await;
        }
        send(None).await;
        Ok(())
    }
}

/// Adds a tensor to the map. Charges for its entry, and for its entries in the lists made from the
/// map.
fn add_tensor(
    tensors: &mut BTreeMap<String, Tensor>,
    key: &str,
    tensor: &Tensor,
    charge: &mut Charge,
) -> Result<()> {
    charge.add_tree_entry::<(String, Tensor)>(tensors.len())?;
    charge.add_allocation(key.len())?;
    charge.add(size_of::<(String, Tensor, Item)>())?;
    // The tensor has sizes and strides, and its item has sizes.
    charge.add(3 * shape_heap_bytes(tensor.layout.shape()))?;
    ensure!(
        tensors.insert(key.into(), tensor.clone()).is_none(),
        InvalidName,
        "`tensors` and `prefix` both give the file a tensor {}",
        Quoted(key)
    );
    Ok(())
}
