//! LoadStream: serves one stream, from its header until its load ends or another stream takes over.

use futures_util::{Stream, StreamExt, TryStreamExt};
use tenside_core::error::{Result, bail, ensure, error};
use tokio::sync::mpsc;
use tokio_stream::wrappers::ReceiverStream;

use super::Call;
use super::conversation::{CallerStream, Conversation, MAX_UNREAD_MESSAGES, Outcome};
use super::detached::Detached;
use super::resumable::LoadOwner;
use crate::engine::Answer;
use crate::proto::load_stream_request::Part;
use crate::proto::{LoadStreamHeader, LoadStreamRequest, LoadStreamResponse, load_stream_response};

impl Call {
    pub(crate) async fn load_stream(
        self,
        requests: impl Stream<Item = Result<LoadStreamRequest>> + Send + 'static,
    ) -> Result<impl Stream<Item = Result<Answer<LoadStreamResponse>>> + Send + 'static> {
        let mut requests = requests.boxed();
        let first = self.wait(requests.try_next()).await?;
        let Some(Part::Header(header)) = first.and_then(|request| request.part) else {
            bail!(InvalidRequest, "a LoadStream starts with a header");
        };
        self.limits().check_name(&header.load_id)?;
        let volume = match (&header.load, &header.model) {
            (Some(load), None) => Some(&load.volume),
            (None, Some(model)) => Some(&model.volume),
            _ => None,
        };
        ensure!(
            volume.is_some_and(String::is_empty),
            InvalidRequest,
            "the header needs either a `load` or a `model`, with no `volume`; Load and Import read the server's volumes"
        );
        let (responses, unread) = mpsc::channel(MAX_UNREAD_MESSAGES);
        let stream = CallerStream {
            requests,
            responses,
        };
        // The load has its own task, so it notices a stalled caller even if that caller reads
        // nothing.
        tokio::spawn(self.serve_load_stream(header, stream));
        Ok(ReceiverStream::new(unread))
    }

    async fn serve_load_stream(self, header: LoadStreamHeader, mut stream: CallerStream) {
        let owner = self
            .engine
            .resumable_loads
            .take_over(&self, &header.load_id);
        match self.run_load(&owner, header, &mut stream).await {
            Outcome::Finished(outcome) => {
                drop(owner);
                finish(stream, outcome).await;
            }
            Outcome::Broken(error) => {
                let time_to_resume = async {
                    tokio::time::sleep(self.limits().stall_timeout).await;
                    Ok(())
                };
                let keep_for_resuming = async {
                    drop(
                        owner
                            .superseded
                            .run_until_cancelled(self.wait(time_to_resume))
                            .await,
                    );
                    drop(owner);
                };
                tokio::join!(finish(stream, Err(error)), keep_for_resuming);
            }
        }
    }

    /// Runs the load over `stream`. Unless the outcome is `Broken`, its tensors are bound or freed by
    /// the time this returns.
    async fn run_load(
        &self,
        owner: &LoadOwner<'_>,
        header: LoadStreamHeader,
        stream: &mut CallerStream,
    ) -> Outcome {
        let mut parked = owner.parked.lock().await;
        let earlier = parked.take().and_then(Detached::into_conversation);
        let mut conversation = match self.resume_or_start(earlier, header).await {
            Ok(conversation) => conversation,
            Err(error) => return Outcome::Finished(Err(error)),
        };
        let exchange = owner
            .superseded
            .run_until_cancelled(conversation.continue_on(stream));
        let outcome = exchange.await.unwrap_or_else(|| {
            Outcome::Broken(error!(
                UploadSuperseded,
                "a newer stream took the load over"
            ))
        });
        match outcome {
            Outcome::Broken(error) if owner.is_resumable(self.limits().max_calls) => {
                *parked = Some(Detached::new(conversation));
                Outcome::Broken(error)
            }
            Outcome::Broken(error) => {
                conversation.end().await;
                Outcome::Finished(Err(error))
            }
            Outcome::Finished(_) => {
                conversation.end().await;
                outcome
            }
        }
    }

    async fn resume_or_start(
        &self,
        earlier: Option<Conversation>,
        header: LoadStreamHeader,
    ) -> Result<Conversation> {
        match earlier {
            Some(earlier) if earlier.is_resumed_by(self, &header) => return Ok(earlier),
            Some(other) => other.end().await,
            None => {}
        }
        Conversation::start(self, header)
    }
}

async fn finish(stream: CallerStream, outcome: Result<Answer<load_stream_response::Part>>) {
    let wrap = |part| LoadStreamResponse { part: Some(part) };
    let last = outcome.map(|answer| answer.map(wrap));
    drop(stream.responses.send(last).await);
}
