//! Everything between a connection and the service: HTTP/2, health and reflection.

use std::sync::Arc;

use tokio_util::sync::CancellationToken;
use tonic::server::NamedService;
use tonic::service::Routes;
use tonic::transport;
use tonic_health::ServingStatus;
use tonic_health::server::{HealthReporter, health_reporter};
use tower::ServiceBuilder;

use super::codec::DecodingRoom;
use super::listener::{Accept, Listener};
use super::service::{Service, TensorServiceServer};
use super::{Error, status};
use crate::engine::Engine;
use crate::proto::DESCRIPTOR_BYTES;
use crate::transport::{CONNECTION_WINDOW, FRAME_BYTES, STREAM_WINDOW, keep_freed_frames};

/// The whole server, and the one service.
const HEALTH_NAMES: [&str; 2] = ["", TensorServiceServer::<Service>::NAME];

pub(super) struct Stack {
    routes: Routes,
    health: HealthReporter,
    room: DecodingRoom,
}

impl Stack {
    pub(super) async fn new(engine: Arc<Engine>) -> Result<Self, Error> {
        keep_freed_frames();
        let (health, health_service) = health_reporter();
        for name in HEALTH_NAMES {
            health
                .set_service_status(name, ServingStatus::Serving)
                .await;
        }
        // google.rpc is there so that tools can show an error's details.
        let reflection = || {
            tonic_reflection::server::Builder::configure()
                .register_encoded_file_descriptor_set(DESCRIPTOR_BYTES)
                .register_encoded_file_descriptor_set(tonic_health::pb::FILE_DESCRIPTOR_SET)
                .register_encoded_file_descriptor_set(tonic_types::pb::FILE_DESCRIPTOR_SET)
        };
        let (room, max_message_bytes) = (
            DecodingRoom::new(engine.limits()),
            engine.limits().max_message_bytes,
        );
        let tensors = TensorServiceServer::new(Service { engine })
            .max_decoding_message_size(max_message_bytes);
        let routes = Routes::new(tensors)
            .add_service(health_service)
            .add_service(reflection().build_v1().map_err(Error::new)?)
            .add_service(reflection().build_v1alpha().map_err(Error::new)?)
            .prepare();
        Ok(Self {
            routes,
            health,
            room,
        })
    }

    /// Takes connections until `closing`, and returns when the last of them has closed.
    pub(super) fn serve(
        &self,
        listener: Listener,
        closing: CancellationToken,
    ) -> impl Future<Output = Result<(), transport::Error>> + use<> {
        let room = self.room;
        let service = ServiceBuilder::new()
            .map_response(status::explain_oversized_request)
            .map_future(move |call| room.around(call))
            .service(self.routes.clone());
        let server = transport::Server::builder()
            .initial_stream_window_size(STREAM_WINDOW)
            .initial_connection_window_size(CONNECTION_WINDOW)
            .max_frame_size(FRAME_BYTES);
        // With a signal, even one that never comes, the end of the connections starts the drain.
        let signal = std::future::pending();
        async move {
            match listener {
                Listener::Tcp(tcp, _) => {
                    server
                        .serve_with_incoming_shutdown(service, tcp.connections(closing), signal)
                        .await
                }
                Listener::Unix(unix) => {
                    server
                        .serve_with_incoming_shutdown(service, unix.connections(closing), signal)
                        .await
                }
            }
        }
    }

    pub(super) async fn report_failure(&self) {
        for name in HEALTH_NAMES {
            self.health
                .set_service_status(name, ServingStatus::NotServing)
                .await;
        }
    }

    /// Tells those who watch the server's health, and ends their streams.
    pub(super) async fn report_draining(&mut self) {
        for name in HEALTH_NAMES {
            self.health
                .set_service_status(name, ServingStatus::NotServing)
                .await;
            self.health.clear_service_status(name).await;
            self.health
                .set_service_status(name, ServingStatus::NotServing)
                .await;
        }
    }
}
