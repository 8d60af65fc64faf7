//! Classifies a call by its path, and lists the services that need no token.

use tenside_core::memory::CallKind;

use crate::proto::{METHODS, inference};

pub(super) const TENSOR_SERVICE: &str = "tenside.v1.TensorService";
pub(super) const KSERVE_SERVICE: &str = "inference.GRPCInferenceService";

/// The only services that take calls without a token. Every other path needs one.
const PUBLIC_SERVICES: [(&str, Public); 3] = [
    ("grpc.health.v1.Health", Public::HealthCheck),
    ("grpc.reflection.v1.ServerReflection", Public::Reflection),
    (
        "grpc.reflection.v1alpha.ServerReflection",
        Public::Reflection,
    ),
];

/// The largest request that a public service reads.
pub(super) const MAX_PUBLIC_REQUEST_BYTES: usize = 4 << 10;

#[derive(Clone, Copy)]
pub(super) enum Route {
    Public(Public),
    /// A method of `TensorService`.
    Tensors(&'static str),
    /// A method of KServe's service, or "other" for one that Tenside lacks.
    KServe(&'static str),
    /// Any other path, whether or not the server has a service for it.
    Other,
}

/// A call that needs no token.
#[derive(Clone, Copy)]
pub(super) enum Public {
    HealthCheck,
    HealthWatch,
    Reflection,
}

impl Route {
    pub(super) fn of(path: &str) -> Self {
        let parts = path.trim_start_matches('/').split_once('/');
        let (service, method) = parts.unwrap_or_default();
        if service == TENSOR_SERVICE {
            let known = METHODS.iter().find(|&&known| known == method);
            return known.map_or(Self::Other, |&method| Self::Tensors(method));
        }
        if service == KSERVE_SERVICE {
            let known = inference::METHODS.iter().find(|&&known| known == method);
            return Self::KServe(known.unwrap_or(&"other"));
        }
        match PUBLIC_SERVICES.iter().find(|&&(name, _)| name == service) {
            Some((_, Public::HealthCheck)) if method == "Watch" => {
                Self::Public(Public::HealthWatch)
            }
            Some(&(_, public)) => Self::Public(public),
            None => Self::Other,
        }
    }

    pub(super) fn is_health(self) -> bool {
        matches!(
            self,
            Self::Public(Public::HealthCheck | Public::HealthWatch)
        )
    }

    /// The `method` in metrics and logs. It comes from a fixed set, so a caller cannot invent one.
    pub(super) fn label(self) -> &'static str {
        match self {
            Self::Tensors(method) | Self::KServe(method) => method,
            _ if self.is_health() => "health",
            _ => "other",
        }
    }

    /// Decides how short of memory the server may be and still admit the call.
    pub(super) fn kind(self) -> CallKind {
        match self {
            Self::Tensors("RunStream" | "Upload" | "Download" | "LoadStream")
            | Self::KServe("ModelStreamInfer")
            | Self::Public(Public::HealthWatch) => CallKind::Stream,
            Self::Tensors("Release" | "CloseSession") | Self::Public(Public::HealthCheck) => {
                CallKind::Vital
            }
            Self::KServe("ServerLive" | "ServerReady") => CallKind::Vital,
            _ => CallKind::Short,
        }
    }
}
