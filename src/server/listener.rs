//! TCP and Unix listeners.

use std::io::{self, ErrorKind};
use std::net::SocketAddr;
use std::os::unix::fs::FileTypeExt;
use std::path::{Path, PathBuf};
use std::time::Duration;

use tokio::io::{AsyncRead, AsyncWrite};
use tokio::net::{TcpListener, TcpStream, UnixListener, UnixStream};

use crate::transport::{unix_path, widen_send_buffer};

/// The pause after `accept` fails, as when the process has run out of file descriptors.
const ACCEPT_PAUSE: Duration = Duration::from_millis(100);

pub(super) enum Listener {
    Tcp(TcpListener, SocketAddr),
    Unix(UnixSocket),
}

/// A Unix listener, which removes its socket file when it drops.
pub(super) struct UnixSocket {
    listener: UnixListener,
    path: PathBuf,
}

impl Drop for UnixSocket {
    fn drop(&mut self) {
        drop(std::fs::remove_file(&self.path));
    }
}

/// Whether `path` is a socket file on which nothing listens any more.
async fn is_abandoned(path: &Path) -> bool {
    let is_socket = path
        .symlink_metadata()
        .is_ok_and(|found| found.file_type().is_socket());
    is_socket
        && UnixStream::connect(path)
            .await
            .is_err_and(|cause| cause.kind() == ErrorKind::ConnectionRefused)
}

impl Listener {
    pub(super) async fn bind(address: &str) -> io::Result<Self> {
        let Some(path) = unix_path(address) else {
            let listener = TcpListener::bind(address).await?;
            let address = listener.local_addr()?;
            return Ok(Self::Tcp(listener, address));
        };
        if is_abandoned(path).await {
            std::fs::remove_file(path)?;
        }
        Ok(Self::Unix(UnixSocket {
            listener: UnixListener::bind(path)?,
            path: path.into(),
        }))
    }

    pub(super) fn address(&self) -> String {
        match self {
            Self::Tcp(_, address) => address.to_string(),
            Self::Unix(socket) if socket.path.is_absolute() => {
                format!("unix://{}", socket.path.display())
            }
            Self::Unix(socket) => format!("unix:{}", socket.path.display()),
        }
    }
}

pub(super) trait Accept: Send + Sync + Sized {
    type Connection: AsyncRead + AsyncWrite + Unpin + Send + 'static;

    fn accept_one(&self) -> impl Future<Output = io::Result<Self::Connection>> + Send;

    fn next(&self) -> impl Future<Output = Self::Connection> + Send {
        async {
            loop {
                match self.accept_one().await {
                    Ok(connection) => return connection,
                    Err(cause) => tracing::warn!(%cause, "cannot accept a connection"),
                }
                tokio::time::sleep(ACCEPT_PAUSE).await;
            }
        }
    }
}

impl Accept for TcpListener {
    type Connection = TcpStream;

    async fn accept_one(&self) -> io::Result<TcpStream> {
        let (connection, _) = self.accept().await?;
        connection.set_nodelay(true).map(|()| connection)
    }
}

impl Accept for UnixSocket {
    type Connection = UnixStream;

    async fn accept_one(&self) -> io::Result<UnixStream> {
        let (connection, _) = self.listener.accept().await?;
        widen_send_buffer(&connection);
        Ok(connection)
    }
}
