//! The calls that only touch names: GetTensor, GetProgram, List, Release and RegisterProgram.

use std::sync::Arc;

use super::Call;
use super::handles::{program_handle, tensor_handle};
use crate::arena::{Binding, Changes, Conditions, Value, is_shared};
use crate::error::{Result, bail};
use crate::program::StoredProgram;
use crate::proto;

const MOST_IN_A_PAGE: usize = 1000;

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
    ) -> Result<proto::GetProgramResponse> {
        let binding = self.find(&request.name, &Conditions::new())?;
        let program = binding.program(&request.name)?;
        Ok(proto::GetProgramResponse {
            program: Some(program_handle(request.name, binding.version, program)),
            steps: program.steps.clone(),
        })
    }

    /// A page's token is its last name.
    pub(crate) fn list(&self, request: proto::ListRequest) -> Result<proto::ListResponse> {
        let size = match request.page_size as usize {
            0 => MOST_IN_A_PAGE,
            size => size.min(MOST_IN_A_PAGE),
        };
        self.scope.read(&Conditions::new(), |names| {
            let mut page = proto::ListResponse::default();
            let mut found = names.list(&request.prefix, &request.page_token);
            for (name, Binding { version, value }) in found.by_ref().take(size) {
                match value {
                    Value::Tensor(tensor) => {
                        page.tensors
                            .push(tensor_handle(name.clone(), *version, tensor))
                    }
                    Value::Program(program) => {
                        page.programs
                            .push(program_handle(name.clone(), *version, program))
                    }
                }
                page.next_page_token.clone_from(name);
            }
            if found.next().is_none() {
                page.next_page_token.clear();
            }
            Ok(page)
        })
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
        let program = StoredProgram::new(request.parameters, request.steps, request.results)?;
        let private = program.free_names.iter().find(|name| !is_shared(name));
        if let (true, Some(name)) = (is_shared(&request.name), private) {
            bail!(
                InvalidProgram,
                "a program under shared/ may name only its parameters and shared/, not {name:?}"
            );
        }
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
