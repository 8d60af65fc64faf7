//! Builds the TLS settings from PEM files, and reads a client's identity from its certificate.

use std::sync::Arc;

use rustls::pki_types::pem::PemObject;
use rustls::pki_types::{CertificateDer, PrivateKeyDer};
use rustls::server::WebPkiClientVerifier;
use rustls::{RootCertStore, ServerConfig, ServerConnection};

use crate::arena::Identity;

fn certificates(pem: &[u8], flag: &str) -> Result<Vec<CertificateDer<'static>>, String> {
    let found: Result<Vec<_>, _> = CertificateDer::pem_slice_iter(without_bom(pem)).collect();
    let found = found.ok().filter(|found| !found.is_empty());
    found.ok_or_else(|| format!("{flag} has no PEM certificate, or a damaged one"))
}

/// Some editors put a byte order mark first.
fn without_bom(pem: &[u8]) -> &[u8] {
    pem.strip_prefix("\u{feff}".as_bytes()).unwrap_or(pem)
}

/// `files` holds the certificate chain, its key and, optionally, the clients' certificate
/// authorities.
pub(super) fn configure(files: &[Vec<u8>]) -> Result<ServerConfig, String> {
    // ring lacks post-quantum key exchange. The provider that has it is a large C library to build.
    #[allow(deprecated)]
    let provider = Arc::new(rustls::crypto::ring::default_provider());
    let verifier = match files.get(2) {
        None => WebPkiClientVerifier::no_client_auth(),
        Some(pem) => {
            let mut roots = RootCertStore::empty();
            for root in certificates(pem, "--tls-client-ca")? {
                roots
                    .add(root)
                    .map_err(|cause| format!("--tls-client-ca: {cause}"))?;
            }
            let builder =
                WebPkiClientVerifier::builder_with_provider(roots.into(), provider.clone());
            builder
                .build()
                .map_err(|cause| format!("--tls-client-ca: {cause}"))?
        }
    };
    let chain = certificates(&files[0], "--tls-cert")?;
    let key = PrivateKeyDer::from_pem_slice(without_bom(&files[1]))
        .map_err(|_| "--tls-key has no PEM private key, or an encrypted one")?;
    let builder =
        ServerConfig::builder_with_provider(provider).with_safe_default_protocol_versions();
    let config = builder.and_then(|builder| {
        builder
            .with_client_cert_verifier(verifier)
            .with_single_cert(chain, key)
    });
    let mut config =
        config.map_err(|cause| format!("--tls-key cannot be used with --tls-cert: {cause}"))?;
    config.alpn_protocols = vec![b"h2".into()];
    Ok(config)
}

/// A client's identity is its certificate's subject, DNS names and URIs, which survive a renewal. A
/// SPIFFE certificate has only a URI.
pub(in crate::server) fn identity_of(connection: &ServerConnection) -> Identity {
    let leaf = connection.peer_certificates()?.first()?;
    let parsed = webpki::EndEntityCert::try_from(leaf).ok()?;
    let mut names: Vec<_> = parsed
        .valid_dns_names()
        .chain(parsed.valid_uri_names())
        .collect();
    names.sort_unstable();
    // A certificate with no subject and no names is identified by its public key.
    let subject = match (parsed.subject(), &names[..]) {
        ([], []) => hex::encode(parsed.subject_public_key_info()),
        (subject, _) => hex::encode(subject),
    };
    Some(format!("{subject} {names:?}").into())
}
