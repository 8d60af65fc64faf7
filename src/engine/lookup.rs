//! The calls that only touch names: GetTensor, GetProgram, List, Release and RegisterProgram.

use std::sync::Arc;

use prost::Message;
use tenside_core::error::{Result, bail, ensure};

use super::answer::STOCK_CLIENT_MAX_BYTES;
use super::handles::{program_handle, tensor_handle};
use super::{Answer, Call};
use crate::arena::{
    Binding, Changes, Conditions, MAX_GENERATED_NAME_BYTES, Role, Value, is_shared,
};
use crate::program::StoredProgram;
use crate::proto;

const MAX_PAGE_SIZE: usize = 1000;
/// The most that a handle takes in a reply besides its contents: a key and a length.
const HANDLE_HEAD_BYTES: usize = 5;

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

    pub(crate) fn get_program(
        &self,
        request: proto::GetProgramRequest,
    ) -> Result<Answer<proto::GetProgramResponse>> {
        let binding = self.find(&request.name, &Conditions::new())?;
        let program = binding.program(&request.name)?;
        let handle = program_handle(request.name, binding.version, program);
        let steps_len: usize = program.steps.iter().map(Message::encoded_len).sum();
        let reply_len = handle.encoded_len() + steps_len;
        let room = (self.engine.transit).reserve_reply(reply_len, program.size_bytes())?;
        let message = proto::GetProgramResponse {
            program: Some(handle),
            steps: program.steps.clone(),
        };
        Ok(Answer { message, room })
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
            for (count, (name, Binding { version, value })) in found.enumerate() {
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
                        let handle = program_handle(name.clone(), *version, program);
                        if !fits(handle.encoded_len()) {
                            return Ok(page);
                        }
                        page.programs.push(handle);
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

    pub(crate) fn release(&self, request: proto::ReleaseRequest) -> Result<proto::ReleaseResponse> {
        let committed = self.scope.commit(Changes {
            conditions: Some(&request.if_version),
            release: &request.names,
            release_prefix: request.prefix.as_deref(),
            bind: Vec::new(),
        })?;
        Ok(proto::ReleaseResponse {
            released_count: committed.released as u64,
        })
    }

    pub(crate) fn register_program(
        &self,
        request: proto::RegisterProgramRequest,
    ) -> Result<proto::RegisterProgramResponse> {
        self.limits().check_steps(request.steps.len())?;
        self.scope.check_bindable([&request.name])?;
        // Storing copies the steps' `data` out of the request.
        let copies_len = request.steps.iter().map(Message::encoded_len).sum();
        let copies = self.engine.transit.reserve_working(copies_len)?;
        let program = StoredProgram::new(request.parameters, request.steps, request.results)?;
        drop(copies);
        let private = program.free_names.iter().find(|name| !is_shared(name));
        if let (true, Some(name)) = (is_shared(&request.name), private) {
            bail!(
                InvalidProgram,
                "a program under shared/ may name only its parameters and shared/, not {name:?}"
            );
        }
        let largest_handle = program_handle(request.name.clone(), u64::MAX, &program);
        let reply_len = largest_handle.encoded_len() + HANDLE_HEAD_BYTES + MAX_GENERATED_NAME_BYTES;
        ensure!(
            reply_len <= STOCK_CLIENT_MAX_BYTES || self.scope.caller.role == Role::Server,
            LimitExceeded,
            "the names of the parameters and results take {reply_len} bytes, past the limit of {STOCK_CLIENT_MAX_BYTES}"
        );
        let program = Arc::new(program);
        let (name, binding) = self.scope.bind(
            request.name,
            Value::Program(program.clone()),
            &request.if_version,
        )?;
        Ok(proto::RegisterProgramResponse {
            program: Some(program_handle(name, binding.version, &program)),
        })
    }
}
