//! Upload. A cancelled stream can look like one that ended normally, so an upload is complete only
//! when its declared size has arrived.

use futures_util::{Stream, TryStreamExt};
use tenside_core::error::{Result, bail, ensure};
use tenside_core::tensor::{DType, Shape};

use super::partial::{PartialUpload, parse_sha256};
use super::resumable::UploadWriter;
use crate::engine::Call;
use crate::proto::upload_request::Part;
use crate::proto::{UploadHeader, UploadRequest, UploadResponse, WireDType};

impl Call {
    pub(crate) async fn upload(
        &self,
        mut messages: impl Stream<Item = Result<UploadRequest>> + Unpin,
    ) -> Result<UploadResponse> {
        let Some(Part::Header(header)) = self.next_part(&mut messages).await? else {
            bail!(InvalidRequest, "an upload starts with a header");
        };
        self.catch_up_if_unmet(&header.if_version).await?;
        let promises_checksum = header.checksum;
        let writer = self.begin_or_resume(header)?;
        let mut trailing = None;
        loop {
            let part = tokio::select! {
                biased;
                error = writer.ended() => return Err(error),
                part = self.next_part(&mut messages) => part?,
            };
            match part {
                None => break,
                Some(_) if trailing.is_some() => {
                    bail!(InvalidRequest, "the SHA-256 must be the last message")
                }
                Some(Part::Chunk(chunk)) => writer.with(|partial| partial.append(&chunk))?,
                Some(Part::Sha256(text)) if promises_checksum => {
                    trailing = Some(parse_sha256(&text)?)
                }
                Some(Part::Sha256(_)) => bail!(
                    InvalidRequest,
                    "a last message with the SHA-256 needs `checksum` in the header"
                ),
                Some(Part::Header(_)) => bail!(InvalidRequest, "an upload has only one header"),
            }
        }
        writer.with(|partial| partial.check_whole(trailing.is_some()))?;
        let bind = |partial: PartialUpload| partial.finish(self.clone(), trailing);
        let tensor = writer.finish(bind).await?;
        Ok(UploadResponse {
            tensor: Some(tensor),
        })
    }

    async fn next_part(
        &self,
        messages: &mut (impl Stream<Item = Result<UploadRequest>> + Unpin),
    ) -> Result<Option<Part>> {
        let Some(message) = self.wait(messages.try_next()).await? else {
            return Ok(None);
        };
        self.renew();
        // JSON may leave an empty chunk out.
        Ok(Some(
            message.part.unwrap_or(Part::Chunk(Default::default())),
        ))
    }

    fn begin_or_resume(&self, mut header: UploadHeader) -> Result<UploadWriter> {
        self.limits().check_name(&header.upload_id)?;
        let offset = std::mem::take(&mut header.offset);
        ensure!(
            offset == 0 || !header.upload_id.is_empty(),
            InvalidRequest,
            "an upload with an offset needs its `upload_id`"
        );
        if offset > 0 {
            return self.resume(&header, offset);
        }
        let dtype = DType::from_wire(header.dtype)?;
        let shape = Shape::from_wire(&header.shape)?;
        dtype.size_bytes(&shape)?;
        let backend = self.backend(self.device(&header.device)?)?;
        if !header.sha256.is_empty() {
            parse_sha256(&header.sha256)?;
        }
        self.scope.check_bindable([&header.name])?;
        self.scope.check_room([&header.name].into_iter(), &[])?;
        self.scope.read(&header.if_version, |_| Ok(()))?;
        self.begin(header, |header| {
            PartialUpload::new(self, header, dtype, shape, backend)
        })
    }
}
