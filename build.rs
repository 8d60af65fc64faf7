//! Compiles the protos, without `protoc`, and derives each op's name and operands from them.

use std::error::Error;
use std::fmt::Write;
use std::path::PathBuf;

use heck::ToUpperCamelCase;
use prost::Message;
use prost_types::field_descriptor_proto::{Label, Type};
use prost_types::{DescriptorProto, FileDescriptorSet};

fn main() -> Result<(), Box<dyn Error>> {
    println!("cargo::rerun-if-changed=proto/tenside");
    println!("cargo::rustc-check-cfg=cfg(fuzzing)");
    let out = PathBuf::from(std::env::var("OUT_DIR")?);
    let files = protox::compile(["tenside/v1/service.proto"], ["proto"])?;
    std::fs::write(out.join("descriptors.bin"), files.encode_to_vec())?;
    std::fs::write(
        out.join("op_table.rs"),
        op_table(&files)? + &method_table(&files),
    )?;

    let mut messages = tonic_prost_build::Config::new();
    messages.enable_type_names();
    tonic_prost_build::configure()
        .build_server(false)
        .bytes(".")
        .btree_map(".")
        .type_attribute(".", "#[non_exhaustive]")
        .compile_fds_with_config(files, messages)?;
    Ok(())
}

fn find<'a>(files: &'a FileDescriptorSet, name: &str) -> &'a DescriptorProto {
    let name = name.trim_start_matches(".tenside.v1.");
    let mut messages = files.file.iter().flat_map(|file| &file.message_type);
    messages
        .find(|message| message.name() == name)
        .expect("protox has resolved every type")
}

fn method_table(files: &FileDescriptorSet) -> String {
    let services = files.file.iter().flat_map(|file| &file.service);
    let names: Vec<_> = services
        .flat_map(|service| &service.method)
        .map(|method| method.name())
        .collect();
    format!("pub(crate) const METHODS: &[&str] = &{names:?};")
}

fn op_table(files: &FileDescriptorSet) -> Result<String, std::fmt::Error> {
    let (mut all, mut names, mut operands) = (String::new(), String::new(), String::new());
    let cases = &find(files, "Step").field;
    for case in cases.iter().filter(|field| field.oneof_index.is_some()) {
        let (name, variant) = (case.name(), case.name().to_upper_camel_case());
        let pushes = push_operands(files, find(files, case.type_name()));
        write!(all, "{name:?},")?;
        writeln!(names, "Self::{variant}(_) => {name:?},")?;
        writeln!(operands, "Self::{variant}(_m) => {{ {pushes} }}")?;
    }
    Ok(format!(
        "impl step::Op {{
            pub(crate) const NAMES: &[&str] = &[{all}];

            pub(crate) fn name(&self) -> &'static str {{ match self {{ {names} }} }}

            /// The field and the tensor's name of each operand that is given.
            pub(crate) fn operands(&self) -> Operands<'_> {{
                let mut found = Operands::new();
                match self {{ {operands} }}
                found.retain(|(_, name)| !name.is_empty());
                found
            }}
        }}"
    ))
}

/// Code that pushes the operands of the message `_m`: its string fields, other than a device.
fn push_operands(files: &FileDescriptorSet, message: &DescriptorProto) -> String {
    let mut code = String::new();
    for field in &message.field {
        let name = field.name();
        let push = match field.r#type() {
            Type::String if name != "device" => format!("found.push(({name:?}, _m.as_str()));"),
            Type::Message => push_operands(files, find(files, field.type_name())),
            _ => continue,
        };
        code += &match field.oneof_index {
            _ if push.is_empty() => continue,
            Some(index) => {
                let oneof = message.oneof_decl[index as usize].name();
                let module = heck::AsSnakeCase(message.name());
                let (kind, case) = (oneof.to_upper_camel_case(), name.to_upper_camel_case());
                format!("if let Some(r#{module}::{kind}::{case}(_m)) = &_m.{oneof} {{ {push} }}")
            }
            None if field.label() == Label::Repeated => {
                format!("for _m in &_m.{name} {{ {push} }}")
            }
            None => format!("{{ let _m = &_m.{name}; {push} }}"),
        };
    }
    code
}
