//! Save.

use std::collections::BTreeMap;
use std::path::PathBuf;

use bytes::Bytes;
use tokio::sync::mpsc;

use super::Call;
use super::extract::{Form, check_rows};
use crate::error::{Result, ensure, error};
use crate::formats::{Item, Outline, Replacement, file_error};
use crate::proto::{SaveRequest, SaveResponse};
use crate::tensor::Tensor;

const PIECE_BYTES: usize = 4 << 20;

impl Call {
    pub(crate) async fn save(&self, request: SaveRequest) -> Result<SaveResponse> {
        self.scope.caller.check_may_write("Save")?;
        let volume = self.engine.volumes.find(&request.volume)?;
        volume.check_writable(&request.volume)?;
        let (names, tensors): (Vec<_>, Vec<_>) =
            self.tensors_to_save(&request)?.into_iter().unzip();
        let describe = |(name, tensor): (String, &Tensor)| {
            check_rows(tensor.dtype, &tensor.layout)
                .map_err(|error| error.context(format!("{name:?}")))?;
            Ok(Item {
                name,
                dtype: tensor.dtype,
                shape: tensor.layout.shape().clone(),
            })
        };
        let items: Vec<_> = names
            .into_iter()
            .zip(&tensors)
            .map(describe)
            .collect::<Result<_>>()?;
        let path = PathBuf::from(&request.path);
        let outline = Outline::new(&path, &items, &request.metadata)?;

        // `None` says that the file is whole. A channel that closes without it abandons the file.
        let (pieces, mut receiver) = mpsc::channel::<Option<Bytes>>(2);
        let write = self.blocking(move |_| {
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
            tokio::try_join!(write, self.send_pieces(outline, &tensors, pieces))?;
        Ok(SaveResponse { size_bytes })
    }

    /// By their names in the file.
    fn tensors_to_save(&self, request: &SaveRequest) -> Result<BTreeMap<String, Tensor>> {
        self.scope.read(&request.if_version, |names| {
            let mut tensors = BTreeMap::new();
            if let Some(prefix) = &request.prefix {
                for (name, binding) in names.under(prefix) {
                    // Programs under the prefix are passed over.
                    tensors.extend(
                        binding
                            .tensor(name)
                            .ok()
                            .map(|tensor| (name[prefix.len()..].into(), tensor.clone())),
                    );
                }
                ensure!(
                    !tensors.is_empty(),
                    NameNotFound,
                    "no tensor's name starts with {prefix:?}"
                );
            }
            for (key, name) in &request.tensors {
                let earlier = tensors.insert(key.clone(), names.find(name)?.tensor(name)?.clone());
                ensure!(
                    earlier.is_none(),
                    InvalidName,
                    "`tensors` and `prefix` both give the file a tensor {key:?}"
                );
            }
            ensure!(
                !tensors.is_empty(),
                InvalidRequest,
                "give `tensors` or a `prefix` to save"
            );
            Ok(tensors)
        })
    }

    /// Stops quietly if the writer has failed, since that has its own error.
    async fn send_pieces(
        &self,
        outline: Outline,
        tensors: &[Tensor],
        pieces: mpsc::Sender<Option<Bytes>>,
    ) -> Result<()> {
        let send = async |piece| pieces.send(piece).await.is_ok();
        send(Some(outline.header.into())).await;
        for (index, padding) in outline.parts {
            let (tensor, size) = (&tensors[index], tensors[index].size_bytes());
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
