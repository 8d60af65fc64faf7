//! `tenside info`

use super::Outcome;
use super::output::{print_json, print_table, size};
use super::remote::Remote;
use crate::proto::{DeviceInfo, VolumeInfo};

#[derive(clap::Args)]
#[command(after_help = "\
Examples:
  tenside info
  tenside info --server unix:///run/tenside.sock --json")]
pub(super) struct Info {
    #[command(flatten)]
    remote: Remote,
}

fn describe(volume: &VolumeInfo) -> String {
    let mark = match volume {
        VolumeInfo { writable: true, .. } => " (rw)",
        VolumeInfo { mapped: true, .. } => " (mmap)",
        _ => "",
    };
    format!("{}{mark}", volume.name)
}

fn describe_gpu(gpu: &DeviceInfo) -> String {
    let memory = match gpu.memory_limit_bytes {
        0 => "not opened".into(),
        limit => format!("{} of {}", size(gpu.memory_used_bytes), size(limit)),
    };
    format!("{}; {memory}", gpu.description)
}

impl Info {
    pub(super) async fn execute(self) -> Outcome {
        let client = self.remote.connect().await?;
        let info = client.get_server_info(Default::default()).await?;
        if self.remote.json {
            return print_json(&info);
        }
        let limits = info.limits.unwrap_or_default();
        let devices: Vec<_> = info
            .devices
            .iter()
            .map(|device| device.name.as_str())
            .collect();
        let gpus = info.devices.iter().filter(|device| device.name != "cpu");
        let gpus = gpus.map(|gpu| [gpu.name.clone(), describe_gpu(gpu)]);
        let volumes: Vec<_> = info.volumes.iter().map(describe).collect();
        let store = match info.has_store {
            true => "yes; shared/ survives a restart",
            false => "none; a restart loses shared/",
        };
        let rows = [
            (
                "version",
                format!("{}, API revision {}", info.version, info.api_revision),
            ),
            ("replica", info.replica),
            (
                "devices",
                format!(
                    "{}; the default is {}",
                    devices.join(", "),
                    info.default_device
                ),
            ),
            (
                "cpu",
                format!("{}, {} threads", info.instruction_set, info.threads),
            ),
            (
                "memory",
                format!(
                    "{} of {}; {} mapped",
                    size(info.memory_used_bytes),
                    size(limits.memory_limit_bytes),
                    size(info.memory_mapped_bytes)
                ),
            ),
            (
                "sessions",
                format!(
                    "{} of {}; up to {} each",
                    info.session_count,
                    limits.max_sessions,
                    size(limits.session_memory_limit_bytes)
                ),
            ),
            ("store", store.into()),
            (
                "volumes",
                if volumes.is_empty() {
                    "none".into()
                } else {
                    volumes.join(", ")
                },
            ),
        ];
        print_table(
            rows.map(|(label, value)| [label.into(), value])
                .into_iter()
                .chain(gpus),
        )
    }
}
