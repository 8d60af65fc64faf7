//! Opens a connection.

use std::path::PathBuf;
use std::time::Duration;

use http::Uri;
use hyper_util::rt::TokioIo;
use tokio::net::UnixStream;
use tonic::metadata::AsciiMetadataValue;
use tonic::transport::{Certificate, Channel, ClientTlsConfig, Endpoint, Identity};

use super::Error;
use crate::transport::{
    CONNECTION_WINDOW, FRAME_BYTES, STREAM_WINDOW, keep_freed_frames, unix_path, widen_send_buffer,
};

const CONNECT_TIMEOUT: Duration = Duration::from_secs(10);

/// The token and certificates for a connection. With either certificate, TCP uses TLS.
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

/// Parses a TCP address, which must have a valid port unless it is a bare `https://HOST`. The
/// `http` crate would fall back to the scheme's default port, and the token would be sent there.
fn tcp_uri(address: &str, uses_tls: bool) -> Option<Uri> {
    let secure = address.strip_prefix("https://");
    let authority = secure.or(address.strip_prefix("http://"));
    let scheme = if uses_tls { "https" } else { "http" };
    let uri = format!("{scheme}://{}", authority.unwrap_or(address));
    let uri: Uri = uri.parse().ok()?;
    let is_bare_host = uri.authority()?.as_str() == uri.host()?;
    (uri.port().is_some() || (secure.is_some() && is_bare_host)).then_some(uri)
}

pub(super) async fn open(address: &str, credentials: &Credentials) -> Result<Channel, Error> {
    keep_freed_frames();
    let path = unix_path(address).map(PathBuf::from);
    let has_certificate = credentials.ca_cert.is_some() || credentials.client_cert.is_some();
    let uses_tls = path.is_none() && (has_certificate || address.starts_with("https://"));
    let uri = match path {
        Some(_) => Some(Uri::from_static("http://localhost")),
        None => tcp_uri(address, uses_tls),
    };
    let malformed = || Error::invalid(format!("{address:?} is not HOST:PORT or unix://PATH"));
    let mut endpoint = Endpoint::from(uri.ok_or_else(malformed)?)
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
        let socket = UnixStream::connect(path).await?;
        widen_send_buffer(&socket);
        std::io::Result::Ok(TokioIo::new(socket))
    };
    let connector = tower::service_fn(move |_| connect(path.clone()));
    endpoint
        .connect_with_connector(connector)
        .await
        .map_err(unreachable)
}

#[cfg(test)]
mod tests {
    use super::tcp_uri;

    #[test]
    fn an_address_never_stands_for_a_port_that_it_does_not_give() {
        for (address, uses_tls, want) in [
            ("host:65535", false, Some("http://host:65535/")),
            ("http://[::1]:7", false, Some("http://[::1]:7/")),
            ("host:7", true, Some("https://host:7/")),
            ("https://host", true, Some("https://host/")),
            ("https://host:65536", true, None),
            ("host:65536", false, None),
            ("host:", false, None),
            ("host:grpc", false, None),
            ("host", true, None),
            ("http://host", false, None),
            ("[::1]", false, None),
            ("50051", false, None),
            ("", false, None),
        ] {
            let got = tcp_uri(address, uses_tls).map(|uri| uri.to_string());
            assert_eq!(got.as_deref(), want, "{address}");
        }
    }
}
