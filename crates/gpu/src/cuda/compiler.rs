//! Compiles each variant of a template with NVRTC when it is first launched, and keeps it.

use std::ffi::{CStr, CString};
use std::sync::Arc;

use cudarc::driver::sys::{self, CUdevice_attribute};
use cudarc::nvrtc::result::{self as nvrtc, NvrtcError};
use cudarc::nvrtc::sys::{nvrtcGetCUBIN, nvrtcGetCUBINSize, nvrtcProgram, nvrtcResult};
use tenside_core::error::{Error, Result, error};

use super::context::{Context, Handle};
use super::source;
use crate::launches::{Launch, VariantCache};

pub(super) struct Module {
    context: Arc<Context>,
    raw: Handle<sys::CUmodule>,
    pub(super) function: Handle<sys::CUfunction>,
}

impl Drop for Module {
    fn drop(&mut self) {
        if self.context.bind().is_ok() {
            // SAFETY: a queue holds each module until its launches are done.
            drop(
                self.context
                    .check(unsafe { sys::cuModuleUnload(self.raw.0) }),
            );
        }
    }
}

pub(super) struct Compiler {
    context: Arc<Context>,
    /// Such as "sm_90".
    architecture: String,
    variants: VariantCache<String, Module>,
}

impl Compiler {
    pub(super) fn new(context: Arc<Context>) -> Result<Self> {
        let major =
            context.attribute(CUdevice_attribute::CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR)?;
        let minor =
            context.attribute(CUdevice_attribute::CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR)?;
        if major < 7 {
            return Err(error!(
                InvalidDevice,
                "its compute capability is {major}.{minor}, and the kernels need 7.0"
            ));
        }
        Ok(Self {
            context,
            architecture: format!("sm_{major}{minor}"),
            variants: VariantCache::new(),
        })
    }

    /// The caller must have bound the context.
    pub(super) fn module(&self, launch: &Launch) -> Result<Arc<Module>> {
        self.variants
            .get(&source::variant(launch), || self.load(launch))
    }

    fn load(&self, launch: &Launch) -> Result<Module> {
        let c_string = |text: String| CString::new(text).expect("the templates have no NUL");
        let image = self.compile(&c_string(source::full_source(launch)))?;
        let context = &self.context;
        let name = c_string(source::template(launch.template).0.into());
        // SAFETY: the image is NVRTC's, and each call writes its handle.
        unsafe {
            let raw =
                context.query(|module| sys::cuModuleLoadData(module, image.as_ptr().cast()))?;
            let function =
                context.query(|function| sys::cuModuleGetFunction(function, raw, name.as_ptr()))?;
            Ok(Module {
                context: context.clone(),
                raw: Handle(raw),
                function: Handle(function),
            })
        }
    }

    /// Compiles to machine code, which a driver loads even if it is a few minor versions older than
    /// NVRTC.
    fn compile(&self, source: &CStr) -> Result<Vec<u8>> {
        // Contraction would make results depend on what the optimiser chose to fuse.
        let options = [
            &format!("--gpu-architecture={}", self.architecture),
            "--std=c++17",
            "--fmad=false",
        ];
        let program = nvrtc::create_program(source, None);
        let program = program.map_err(|failure| error!(Internal, "NVRTC answers {failure:?}"))?;
        // SAFETY: the program and its source live until the last call, and the image has the size
        // that NVRTC asked for.
        unsafe {
            let image = nvrtc::compile_program(program, &options).and_then(|()| {
                let mut size = 0;
                nvrtcGetCUBINSize(program, &mut size).result()?;
                let mut image = vec![0u8; size];
                nvrtcGetCUBIN(program, image.as_mut_ptr().cast())
                    .result()
                    .map(|()| image)
            });
            let image = image.map_err(|failure| self.to_error(program, failure));
            let _ = nvrtc::destroy_program(program);
            image
        }
    }

    /// # Safety
    /// The program has not been destroyed.
    unsafe fn to_error(&self, program: nvrtcProgram, NvrtcError(failure): NvrtcError) -> Error {
        // SAFETY: the caller guarantees it.
        let log = unsafe { nvrtc::get_program_log(program) }.unwrap_or_default();
        let log = String::from_utf8_lossy(bytemuck::cast_slice(&log));
        tracing::error!(?failure, ?log, "a kernel did not compile");
        let device = self.context.device;
        let architecture = &self.architecture;
        match failure {
            nvrtcResult::NVRTC_ERROR_INVALID_OPTION => {
                error!(
                    InvalidDevice,
                    "{device} is {architecture}, which this version of NVRTC does not support"
                )
            }
            nvrtcResult::NVRTC_ERROR_BUILTIN_OPERATION_FAILURE => error!(
                InvalidDevice,
                "NVRTC cannot load libnvrtc-builtins; add its folder to LD_LIBRARY_PATH"
            ),
            _ => error!(
                Internal,
                "NVRTC answers {failure:?}; the server's log has the details"
            ),
        }
    }
}
