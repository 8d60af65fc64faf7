//! The calls that are a program of one step, with a flat request.

use tenside_core::error::{Result, bail};

use crate::arena::Conditions;
use crate::engine::Call;
use crate::proto::step::Op;
use crate::proto::view_request::View;
use crate::proto::{self, RunRequest, Step, TensorHandle, create, create_request};

pub(crate) struct OneStep {
    name: String,
    op: Op,
    device: String,
    if_version: Conditions,
}

impl OneStep {
    fn new(name: String, if_version: Conditions, op: Op) -> Self {
        Self {
            name,
            op,
            device: String::new(),
            if_version,
        }
    }

    pub(crate) fn create(request: proto::CreateRequest) -> Self {
        let proto::CreateRequest {
            name,
            dtype,
            shape,
            data,
            values,
            int_values,
            string_values,
            bytes_values,
            constant,
            device,
            if_version,
        } = request;
        let constant = constant.map(|constant| match constant {
            create_request::Constant::Fill(value) => create::Constant::Fill(value),
            create_request::Constant::IntFill(value) => create::Constant::IntFill(value),
        });
        let op = proto::Create {
            dtype,
            shape,
            data,
            values,
            int_values,
            string_values,
            bytes_values,
            constant,
            ..proto::Create::default()
        };
        Self {
            device,
            ..Self::new(name, if_version, Op::Create(op))
        }
    }

    pub(crate) fn view(request: proto::ViewRequest) -> Result<Self> {
        let input = request.input;
        let op = match request.view {
            Some(View::Reshape(to)) => Op::Reshape(proto::Reshape {
                input,
                shape: to.shape,
                ..proto::Reshape::default()
            }),
            Some(View::Slice(to)) => Op::Slice(proto::Slice {
                input,
                ranges: to.ranges,
            }),
            Some(View::BroadcastTo(to)) => Op::BroadcastTo(proto::BroadcastTo {
                input,
                shape: to.shape,
                ..proto::BroadcastTo::default()
            }),
            Some(View::AsStrided(to)) => Op::AsStrided(proto::AsStrided {
                input,
                shape: to.shape,
                strides: to.strides,
                offset: to.offset,
                ..proto::AsStrided::default()
            }),
            None => bail!(
                InvalidRequest,
                "give one of `reshape`, `slice`, `broadcast_to` and `as_strided`"
            ),
        };
        Ok(Self::new(request.name, request.if_version, op))
    }

    pub(crate) fn transpose(request: proto::TransposeRequest) -> Self {
        let proto::TransposeRequest {
            name,
            input,
            axes,
            if_version,
        } = request;
        Self::new(
            name,
            if_version,
            Op::Transpose(proto::Transpose { input, axes }),
        )
    }

    pub(crate) fn matmul(request: proto::MatMulRequest) -> Self {
        let proto::MatMulRequest {
            name,
            a,
            b,
            transpose_a,
            transpose_b,
            bias,
            b_scales,
            dtype,
            precision,
            if_version,
        } = request;
        let op = proto::Matmul {
            a,
            b,
            transpose_a,
            transpose_b,
            bias,
            b_scales,
            dtype,
            precision,
        };
        Self::new(name, if_version, Op::Matmul(op))
    }

    pub(crate) fn to_dtype(request: proto::ToDtypeRequest) -> Self {
        let proto::ToDtypeRequest {
            name,
            input,
            dtype,
            saturate,
            if_version,
        } = request;
        let op = proto::ToDtype {
            input,
            dtype,
            like: String::new(),
            saturate,
        };
        Self::new(name, if_version, Op::ToDtype(op))
    }
}

impl Call {
    pub(crate) async fn run_one(&self, step: OneStep) -> Result<Option<TensorHandle>> {
        const RESULT: &str = "result";
        let request = RunRequest {
            steps: vec![Step {
                outputs: vec![RESULT.into()],
                op: Some(step.op),
                ..Step::default()
            }],
            keep: [(RESULT.into(), step.name)].into(),
            device: step.device,
            if_version: step.if_version,
            ..RunRequest::default()
        };
        Ok(self.run(request).await?.message.tensors.remove(RESULT))
    }
}
