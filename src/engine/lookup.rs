//! The calls that only touch names: GetTensor, List and Release.

use prost::Message;
use tenside_core::error::Result;

use super::answer::STOCK_CLIENT_MAX_BYTES;
use super::handles::{HANDLE_HEAD_BYTES, tensor_handle};
use super::{Answer, Call};
use crate::arena::{Binding, Changes, Conditions, Value};
use crate::proto;

const MAX_PAGE_SIZE: usize = 1000;

impl Call {
    pub(super) fn find(&self, name: &str, conditions: &Conditions) -> Result<Binding> {
        self.scope
            .read(conditions, |names| names.find(name).cloned())
    }

    pub(crate) fn get_tensor(
        &self,
        request: proto::GetTensorRequest,
    ) -> Result<proto::GetTensorResponse> {
        let binding = self.find(&request.name, &Conditions::new())?;
        let tensor = binding.tensor(&request.name)?;
        Ok(proto::GetTensorResponse {
            tensor: Some(tensor_handle(request.name, binding.version, tensor)),
        })
    }

    /// A page's token is its last name. A page ends early rather than pass what a stock client takes.
    pub(crate) fn list(&self, request: proto::ListRequest) -> Result<Answer<proto::ListResponse>> {
        let size = match request.page_size as usize {
            0 => MAX_PAGE_SIZE,
            size => size.min(MAX_PAGE_SIZE),
        };
        let message = self.scope.read(&Conditions::new(), |names| {
            let mut page = proto::ListResponse::default();
            let mut handles_len = 0;
            let found = names.list(&request.prefix, &request.page_token);
            for (count, (name, Binding { version, value, .. })) in found.enumerate() {
                let mut fits = |handle_len: usize| {
                    handles_len += HANDLE_HEAD_BYTES + handle_len;
                    let page_len = handles_len + HANDLE_HEAD_BYTES + name.len();
                    count == 0 || (count < size && page_len <= STOCK_CLIENT_MAX_BYTES)
                };
                match value {
                    Value::Tensor(tensor) => {
                        let handle = tensor_handle(name.clone(), *version, tensor);
                        if !fits(handle.encoded_len()) {
                            return Ok(page);
                        }
                        page.tensors.push(handle);
                    }
                    Value::Program(program) => {
                        let handle = program.handle(name.clone(), *version);
                        if !fits(handle.encoded_len()) {
                            return Ok(page);
                        }
                        page.programs.push(handle);
                    }
                    Value::Table(table) => {
                        let handle = self.table_handle(name.clone(), *version, table);
                        if !fits(handle.encoded_len()) {
                            return Ok(page);
                        }
                        page.tables.push(handle);
                    }
                }
                page.next_page_token.clone_from(name);
            }
            page.next_page_token.clear();
            Ok(page)
        })?;
        let room = self
            .engine
            .transit
            .reserve_reply(message.encoded_len(), 0)?;
        Ok(Answer { message, room })
    }

    pub(crate) async fn release(
        &self,
        request: proto::ReleaseRequest,
    ) -> Result<proto::ReleaseResponse> {
        let changes = Changes {
            conditions: request.if_version,
            release: request.names,
            release_prefix: request.prefix,
            ..Changes::default()
        };
        let committed = self.commit(changes).await?;
        Ok(proto::ReleaseResponse {
            released_count: committed.released as u64,
        })
    }
}
