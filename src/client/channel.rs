//! Opens a connection.

use std::path::PathBuf;
use std::time::Duration;

use hyper_util::rt::TokioIo;
use tokio::net::UnixStream;
use tonic::metadata::AsciiMetadataValue;
use tonic::transport::{Certificate, Channel, ClientTlsConfig, Endpoint, Identity};

use super::Error;
use crate::transport::{
    CONNECTION_WINDOW, FRAME_BYTES, STREAM_WINDOW, keep_freed_frames, unix_path, widen_send_buffer,
};

const CONNECT_TIMEOUT: Duration = Duration::from_secs(10);

/// How a client and a server know each other. With either certificate, TCP uses TLS.
#[derive(Clone, Default)]
#[non_exhaustive]
pub struct Credentials {
    /// A bearer token, which goes with every call.
    pub token: Option<String>,
    /// The PEM certificates to trust, in place of the system's.
    pub ca_cert: Option<Vec<u8>>,
    /// The client's own PEM certificate chain, for mutual TLS.
    pub client_cert: Option<Vec<u8>>,
    /// That certificate's PEM private key.
    pub client_key: Option<Vec<u8>>,
}

impl Credentials {
    pub(super) fn authorization(&self) -> Result<Option<AsciiMetadataValue>, Error> {
        let Some(token) = &self.token else {
            return Ok(None);
        };
        let header = AsciiMetadataValue::try_from(format!("Bearer {}", token.trim()));
        let mut header = header.map_err(|_| Error::invalid("the token has a control character"))?;
        header.set_sensitive(true);
        Ok(Some(header))
    }

    fn tls(&self) -> ClientTlsConfig {
        let tls = ClientTlsConfig::new().timeout(CONNECT_TIMEOUT);
        let tls = match &self.ca_cert {
            Some(pem) => tls.ca_certificate(Certificate::from_pem(pem)),
            None => tls.with_native_roots(),
        };
        match self.client_cert.as_ref().zip(self.client_key.as_ref()) {
            Some((chain, key)) => tls.identity(Identity::from_pem(chain, key)),
            None => tls,
        }
    }
}

pub(super) async fn open(address: &str, credentials: &Credentials) -> Result<Channel, Error> {
    keep_freed_frames();
    let path = unix_path(address).map(PathBuf::from);
    let has_certificate = credentials.ca_cert.is_some() || credentials.client_cert.is_some();
    let uses_tls = path.is_none() && (has_certificate || address.starts_with("https://"));
    let host = address
        .trim_start_matches("http://")
        .trim_start_matches("https://");
    let uri = match path {
        Some(_) => "http://localhost".into(),
        None if uses_tls => format!("https://{host}"),
        None => format!("http://{host}"),
    };
    let mut endpoint = Endpoint::from_shared(uri)
        .map_err(|_| Error::invalid(format!("{address:?} is not HOST:PORT or unix://PATH")))?
        .connect_timeout(CONNECT_TIMEOUT)
        .initial_stream_window_size(STREAM_WINDOW)
        .initial_connection_window_size(CONNECTION_WINDOW)
        .max_frame_size(FRAME_BYTES);
    let unreachable = |cause| Error::unreachable(address, &cause);
    if uses_tls {
        endpoint = endpoint
            .tls_config(credentials.tls())
            .map_err(unreachable)?;
    }
    let Some(path) = path else {
        return endpoint.connect().await.map_err(unreachable);
    };
    let connect = async |path| {
        UnixStream::connect(path)
            .await
            .inspect(widen_send_buffer)
            .map(TokioIo::new)
    };
    let connector = tower::service_fn(move |_| connect(path.clone()));
    endpoint
        .connect_with_connector(connector)
        .await
        .map_err(unreachable)
}
